"""`schema` declares the settings, `values` gives their limits, and `compose` reads a command line."""
