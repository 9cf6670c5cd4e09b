"""The record of a run: its folder, its progress on the terminal, and its mirror in MLflow."""
