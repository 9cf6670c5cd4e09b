"""`prepare`: scan the input into parts, merge their counts into a vocabulary, and encode the shards."""
