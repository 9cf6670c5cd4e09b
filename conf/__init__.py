"""Hydra config groups, installed as `distlm.conf`. Defaults live in `distlm.config.schema`."""
