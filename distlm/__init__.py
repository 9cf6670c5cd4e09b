"""A distributed trainer for the neural probabilistic language model of Bengio et al. (2003)."""

__version__ = "0.1.0"
