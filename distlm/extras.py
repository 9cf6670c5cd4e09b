"""Optional dependencies, grouped as the extras of `pyproject.toml` group them."""

from importlib.util import find_spec

from distlm.errors import UserError

_MODULES = {
    "analysis": ("scipy", "sklearn"),
    "flashlight": ("flashlight",),
    "pyctcdecode": ("pygtrie", "pyctcdecode"),
}
_FURTHER_STEPS = {"pyctcdecode": ", and pip install --no-deps pyctcdecode"}  # It pins an older NumPy.


def require_extra(extra: str, feature: str) -> None:
    """Refuse `feature`, named as a user types it, unless the extra that it needs is installed."""
    if not all(map(find_spec, _MODULES[extra])):
        cure = f"run pip install 'distlm[{extra}]'{_FURTHER_STEPS.get(extra, '')}"
        raise UserError(f"{feature} needs the {extra} extra; {cure}")
