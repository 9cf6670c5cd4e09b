"""This package carries out one `run`: its settings, its `loop`, its workers, checkpoints and recovery."""
