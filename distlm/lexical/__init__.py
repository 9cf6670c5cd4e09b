"""This package finds a network's word vectors, neighbours and senses, and guesses vectors for new words."""
