"""A step trains one worker's `shard` of the network on a batch. Read `step` first.

`back_end` says what the step leaves to a back end, and `compiled` and `on_torch` are the two back ends.
"""
