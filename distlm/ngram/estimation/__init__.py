"""This package estimates n-gram models out of core, as tasks. `driver` describes the stages."""
