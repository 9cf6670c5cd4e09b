"""This module compares the versions of code that all the nodes of a run must share."""

import hashlib
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import distlm


@cache
def versions() -> dict[str, str]:
    """Return this node's versions. Ray checks its own, and CPU and CUDA builds of torch count as the same."""
    root, digest = Path(distlm.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        if path.parent.name != "conf":
            digest.update(path.read_bytes())
    libraries = {name: metadata.version(name).partition("+")[0] for name in ("torch", "numpy", "pyarrow")}
    python = ".".join(platform.python_version_tuple()[:2])
    return {"distlm": f"{distlm.__version__} (code {digest.hexdigest()[:8]})", "Python": python, **libraries}


def differences(theirs: dict[str, str], drivers: dict[str, str]) -> list[str]:
    """Describe each difference between the `versions` of a node and those of the driver."""
    return [
        f"has {name} {theirs[name]}, and the driver {mine}; install the same on both"
        for name, mine in drivers.items()
        if theirs[name] != mine
    ]
