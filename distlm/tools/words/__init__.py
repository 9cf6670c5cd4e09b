"""This package finds a network's word vectors, neighbours and senses, and sets priors for rare words."""
