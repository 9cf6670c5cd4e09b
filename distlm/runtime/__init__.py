"""Workers and tasks run in this process, on a private Ray or on a cluster. Only this package imports Ray."""
