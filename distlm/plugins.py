"""These are the names that a user's own encoder needs. `distlm` exports them."""

from collections.abc import Callable

from distlm.config.schema import ModelConfig as ModelConfig
from distlm.network.encoders import ENCODERS
from distlm.network.encoders import Encoder as Encoder
from distlm.network.ops import Ops as Ops


def register_encoder(name: str) -> Callable[[type[Encoder]], object]:
    """Decorate a subclass of `Encoder`, so that `model.encoder=NAME` selects it."""
    return ENCODERS.register(name)
