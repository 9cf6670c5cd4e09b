"""The work of each command, as functions that the command line and the Python interface both call.

They take paths as a user types them, return a result and print nothing. Progress goes to the log.
"""
