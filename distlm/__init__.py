"""A distributed trainer for the neural probabilistic language model of Bengio et al. (2003).

The names in `__all__` are the Python interface. The modules are private.
"""

from importlib import import_module as _import
from typing import TYPE_CHECKING, Any

from distlm.errors import DistlmError, UserError

if TYPE_CHECKING:
    from distlm.api import Model, State, load, prepare, train
    from distlm.model.encoders import Encoder, ModelConfig, Ops, register_encoder

__version__ = "0.3.0"
__all__ = ["DistlmError", "Model", "State", "UserError", "load", "prepare", "train"]
__all__ += ["Encoder", "ModelConfig", "Ops", "register_encoder"]


def __getattr__(name: str) -> Any:
    """Import the interface on first use, because it is slow. Stored MLflow models need `_load_pyfunc`."""
    if name in ("Encoder", "ModelConfig", "Ops", "register_encoder"):  # Only these need torch.
        return getattr(_import("distlm.model.encoders"), name)
    if name in (*__all__, "_load_pyfunc"):
        return getattr(_import("distlm.api"), name)
    raise AttributeError(f"module 'distlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
