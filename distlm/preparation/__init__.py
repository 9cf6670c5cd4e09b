"""`prepare` scans the input into parts, merges their counts into a vocabulary, and encodes the shards."""
