"""These errors are reported in one line, without a traceback."""

from collections.abc import Sequence


class DistlmError(Exception):
    """The work failed for a known cause that is not the user's mistake."""

    exit_code = 1


class UserError(DistlmError):
    """The command or its inputs have a mistake. The message gives the cause and the cure."""

    exit_code = 2


class DamagedError(UserError):
    """A stored file is missing, cut short or altered."""


class ClusterError(UserError):
    """The cluster cannot take the run. `nodes` holds Ray's ids of the nodes at fault."""

    def __init__(self, message: str, nodes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.nodes = nodes


class InsufficientResources(ClusterError):
    """The cluster has too few CPUs or GPUs."""


class Interrupted(DistlmError):
    """A signal stopped the work. Running the same command again resumes it."""

    exit_code = 75


class WorkerLost(DistlmError):
    """The worker group failed in a way that restarting it may fix."""


class Diverged(DistlmError):
    """Training has made the weights far worse, or not finite, so they must not be stored."""


class Unreachable(DistlmError):
    """Storage has hung, or has kept failing in a way that may pass."""


class OutOfMemory(DistlmError):
    """A worker could not get memory. A caller that knows the settings can give a better cure."""

    def cured_by(self, cure: str) -> "OutOfMemory":
        return OutOfMemory(f"{str(self).rpartition('; ')[0]}; {cure}")

    @classmethod
    def behind(cls, error: BaseException, who: str) -> "OutOfMemory | None":
        """Translate an out-of-memory error of Python, NumPy, torch or Ray. Any other gives None."""
        if "MemoryError" not in type(error).__name__ and "can't allocate memory" not in str(error):
            return None
        return cls(f"{who} ran out of memory; raise parallel.vocab")
