"""The network in plain torch, and the folder that stores its weights."""
