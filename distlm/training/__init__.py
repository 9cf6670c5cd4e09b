"""Training is a step on each worker (`shard`, `worker`) and a loop that directs the workers (`loop`)."""
