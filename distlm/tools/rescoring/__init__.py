"""This package ranks n-best lists again with a model, counts word errors, and tunes the weights."""
