"""This package turns text into token ids, and token ids into batches."""
