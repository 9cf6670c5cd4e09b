"""Measuring the trainer against plain PyTorch."""
