"""A step on one worker (`shard`, `worker`), and the loop that directs the workers (`loop`)."""
