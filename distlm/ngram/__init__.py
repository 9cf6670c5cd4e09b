"""This package holds count-based language models, stored as sorted arrays."""
