"""The cost model, its calibration, and the layouts and settings that it chooses."""
