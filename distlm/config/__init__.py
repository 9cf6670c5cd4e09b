"""Settings: their types (`schema`), their `limits`, and how a command line becomes them (`compose`)."""
