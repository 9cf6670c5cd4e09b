"""The compiled step records a whole training step as kernel calls, and replays it on the worker's threads.

Read `step` first. `examples` takes a block of examples up to its states and back, and `exact` and `sparse`
are the output layers. `rows`, `exchange` and `dense` bring weights in and take their gradients to the update.
"""
