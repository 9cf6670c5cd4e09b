"""This package copies a run's folder to MLflow. No other package imports MLflow."""
