"""`prepare` scans the input, splits it, merges its counts into a vocabulary, and encodes the shards."""
