"""This package carries out one run.

`request` fills in the settings, and `run` checks them against the folder's `identity` and takes its `lease`.
The `supervisor` starts the workers, again after a failure, and the `loop` has them train, validate and save.
"""
