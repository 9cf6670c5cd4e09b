"""Failures that are reported in one line, without a traceback."""


class DistlmError(Exception):
    """A failure with a known cause that is not the user's doing."""

    exit_code = 1


class UserError(DistlmError):
    """A mistake in the command or its inputs. The message gives the cause and the cure."""

    exit_code = 2


class DamagedError(UserError):
    """A stored file is missing, cut short or altered."""


class Interrupted(DistlmError):
    """A signal stopped the work. The same command carries on from where it got to."""

    exit_code = 75
