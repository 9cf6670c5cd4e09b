name: whitespace
