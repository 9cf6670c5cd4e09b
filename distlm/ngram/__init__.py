"""Count-based language models, on sorted arrays."""
