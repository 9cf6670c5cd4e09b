"""Each output layer has the interface in `layer`."""

from distlm.errors import UserError
from distlm.model.softmax.layer import OutputLayer
from distlm.registry import Registry

OUTPUT_LAYERS = Registry[type[OutputLayer]]("softmax.name", __name__)


def check_shards(shards: int, vocab_size: int) -> None:
    if shards > vocab_size:
        raise UserError(
            f"parallel.vocab={shards} is more shards than there are words ({vocab_size}); lower it"
        )
