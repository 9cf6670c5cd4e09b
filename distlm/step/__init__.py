"""A step trains one worker's `shard` of the network on a batch: in `compiled`, or else in `torch_step`."""
