"""Sort the errors of storage into those that may pass, which are worth a retry, and those that last."""

import errno
import re

from distlm.errors import DistlmError, UserError

_PASSING_NAMES = """
    EIO ESTALE ETIMEDOUT EAGAIN EREMOTEIO ENOLINK ECOMM ENOTCONN ECONNABORTED ECONNREFUSED ECONNRESET
    EHOSTDOWN EHOSTUNREACH ENETDOWN ENETRESET ENETUNREACH
"""
_PASSING = {getattr(errno, name) for name in _PASSING_NAMES.split() if hasattr(errno, name)}
_QUOTED_ERRNO = re.compile(r"\[errno (\d+)\]")
_FROM_SERVICE = re.compile(r"(?:AWS Error|google::cloud::Status).*", re.DOTALL)
_REFUSAL = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE|NO_SUCH_BUCKET|HTTP status (301|40[013])"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|INVALID_ARGUMENT"
)
_BUSY = re.compile(
    r"SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|HTTP status (429|50[0234])"
    r"|Status\((RESOURCE_EXHAUSTED|INTERNAL|UNAVAILABLE)(?!.*CURL)",
    re.DOTALL,
)


def may_pass(error: Exception) -> bool:
    """Say whether a disk or a service has failed in a way that the same request may not meet again."""
    if isinstance(error, FileNotFoundError):
        return False
    if found := _FROM_SERVICE.search(str(error)):
        return not _REFUSAL.search(found[0])
    quoted = _QUOTED_ERRNO.search(str(error))  # Parquet's reader keeps only the text of some errors.
    return (int(quoted[1]) if quoted else getattr(error, "errno", None)) in _PASSING


def reason(error: Exception) -> str:
    found = _FROM_SERVICE.search(str(error))
    return found[0] if found else str(error)


def service_mistake(error: Exception, what: str, has_answered: bool) -> UserError | None:
    """Explain a service's refusal. One that has never answered probably has the wrong address."""
    if isinstance(error, FileNotFoundError) or not _FROM_SERVICE.search(str(error)):
        return None
    if not may_pass(error):
        return UserError(f"{what} is refused ({reason(error)}); check the bucket and the credentials")
    if has_answered or _BUSY.search(reason(error)):
        return None
    cure = "check the network, and the endpoint in the URI or AWS_ENDPOINT_URL"
    return UserError(f"{what} cannot be reached ({reason(error)}); {cure}")


def unwritable(error: OSError, what: str) -> DistlmError | None:
    """Explain why a disk takes no writes, if that is what the error says."""
    match error.errno:
        case errno.ENOSPC | errno.EDQUOT:
            cure = "free some space, and run the same command again"
            return DistlmError(f"the disk is full, so {what} cannot be written; {cure}")
        case errno.EROFS:
            cure = "mount it for writing, or use a folder elsewhere"
            return UserError(f"{what} cannot be written, as its file system is read-only; {cure}")
        case errno.EACCES | errno.EPERM:
            cure = "change the folder's permissions, or use another"
            return UserError(f"{what} cannot be written, as permission is denied; {cure}")
    return None
