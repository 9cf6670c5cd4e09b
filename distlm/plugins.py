"""These are the names that a user's own encoder needs. `distlm` exports them."""

from collections.abc import Callable

from distlm.config.schema import ModelConfig as ModelConfig
from distlm.model.encoders import ENCODERS
from distlm.model.encoders import Encoder as Encoder
from distlm.model.ops import Ops as Ops


def register_encoder(name: str) -> Callable[[type[Encoder]], object]:
    """Decorate a subclass of `Encoder`, so that `model.encoder=NAME` selects it."""
    return ENCODERS.register(name)
