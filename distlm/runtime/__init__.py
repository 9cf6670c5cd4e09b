"""Runs workers and tasks in this process, on a private Ray or on a cluster. Only this package imports Ray."""
