"""`schema` types the settings, `limits` checks their values, and `compose` reads a command line."""
