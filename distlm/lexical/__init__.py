"""What a network knows of words: their vectors, neighbours and senses, and guesses for new ones."""
