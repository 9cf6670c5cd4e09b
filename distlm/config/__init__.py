"""Settings: their types and limits (`schema`), and how a command line becomes them (`compose`)."""
