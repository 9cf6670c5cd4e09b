"""These are the things that are done with a trained model, and the preparing of data for the commands."""
