"""Failures that are reported in one line, without a traceback."""

from collections.abc import Sequence


class DistlmError(Exception):
    """A failure with a known cause that is not the user's doing."""

    exit_code = 1


class UserError(DistlmError):
    """A mistake in the command or its inputs. The message gives the cause and the cure."""

    exit_code = 2


class DamagedError(UserError):
    """A stored file is missing, cut short or altered."""


class ClusterError(UserError):
    """The cluster, as it is, cannot take the run."""

    def __init__(self, message: str, nodes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.nodes = nodes
        """Ray's ids of those to blame."""


class InsufficientResources(ClusterError):
    """It has too few CPUs or GPUs."""


class Interrupted(DistlmError):
    """A signal stopped the work. The same command carries on from where it got to."""

    exit_code = 75


class WorkerLost(DistlmError):
    """The mesh broke for a reason that a new mesh may not meet."""


class Unreachable(DistlmError):
    """Storage that used to answer no longer does."""


class OutOfMemory(DistlmError):
    @classmethod
    def behind(cls, error: BaseException, who: str) -> "OutOfMemory | None":
        """The shortage that an error from Python, NumPy, torch or Ray reports, if it reports one."""
        if "MemoryError" not in type(error).__name__ and "can't allocate memory" not in str(error):
            return None
        return cls(f"{who} ran out of memory; raise parallel.vocab, or set parallel.shard_features=true")
