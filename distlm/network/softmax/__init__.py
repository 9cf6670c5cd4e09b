"""Each output layer holds one range of rows, and has the interface in `layer`."""

from distlm.errors import UserError
from distlm.network.softmax.layer import OutputLayer
from distlm.registry import Registry

OUTPUT_LAYERS = Registry[type[OutputLayer]]("softmax.name", __name__)


def check_shards(shards: int, softmax: str, vocab_size: int) -> None:
    if shards > (most := OUTPUT_LAYERS[softmax].Order(vocab_size).most_shards):
        raise UserError(
            f"parallel.vocab={shards} is more shards than the {most} that {vocab_size} words make; lower it"
        )
