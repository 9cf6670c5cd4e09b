"""This package records a run: in its folder, on the terminal, and in MLflow."""
