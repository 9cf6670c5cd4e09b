"""One function assembles a worker's part of the network, and one class counts its weights and work."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distlm.config.schema import ModelConfig, SoftmaxConfig, TrainConfig
from distlm.forks import shared_state
from distlm.model.compiled.forward import LookUp, without_gradients
from distlm.model.contexts import LeadIn
from distlm.model.encoders import Encoder, new_encoder
from distlm.model.features import Features, features_of
from distlm.model.features.ngrams import NGRAMS, Ngrams, PackedNgrams
from distlm.model.parameter import Parameter, WeightSource
from distlm.model.softmax import OUTPUT_LAYERS, OutputLayer
from distlm.parallel.mesh import Axis, Mesh
from distlm.parallel.ownership import Ownership

_OPERATIONS_A_PRODUCT = 6  # A multiplication and an addition, once on the way up and twice on the way down.


class Network(NamedTuple):
    features: Features
    ngrams: Ngrams | None
    encoder: Encoder
    encoder_parameters: list[Parameter]
    """These share their memory with `encoder.parameters()`, and are in the same order."""
    output: OutputLayer
    lead_in: Callable[[np.ndarray], np.ndarray]
    """Outside training, contexts pass through this. It changes them only if the network crosses records."""

    @property
    def parameters(self) -> list[Parameter]:
        """List every parameter once, from the bottom up."""
        tables = [source.table for source in self.features.sources if not source.table.tied]
        tables += [self.ngrams.table] if self.ngrams else []
        return [*tables, *self.encoder_parameters, *self.output.parameters]

    def encoding(self, packed: PackedNgrams | None = None) -> Callable[[np.ndarray, LookUp], Tensor]:
        """Return a function from contexts to their states, for validation and scoring.

        It is valid until the encoder's weights change, and does not keep the tables of features alive.
        """
        encode = without_gradients(self.encoder, self.output.order.size, packed or self.ngrams)
        lead_in = self.lead_in
        return lambda contexts, look_up: encode(lead_in(contexts), look_up)


def assemble(
    model: ModelConfig,
    softmax: SoftmaxConfig,
    weights: WeightSource,
    counts: np.ndarray,
    words: Callable[[], pa.Array],
    mesh: Mesh,
    shard_features: bool,
) -> Network:
    """Build one worker's part of the network. `words` reads the vocabulary, which only spelling needs."""
    layer = OUTPUT_LAYERS[softmax.name]  # This imports the plugins, which must not draw from the seed below.
    with shared_state, torch.random.fork_rng(devices=[]):  # Every worker's encoder must start alike.
        torch.default_generator.manual_seed(weights.seed % 2**63)
        encoder = new_encoder(model).to(weights.device, weights.dtype)
    adopted = [weights.adopt(f"hidden.{name}", each) for name, each in encoder.named_parameters()]
    output = layer.of(softmax, weights.table, encoder.width, mesh, counts)
    holders = mesh if shard_features else Mesh(Axis(), mesh.data)
    features = features_of(model, weights.table, holders, output, words)
    ngrams = None
    if model.ngram_rows:
        table = weights.table(NGRAMS, Ownership.dealt(model.ngram_rows, holders), model.hidden)
        ngrams = Ngrams(table.update_by_row(), len(counts))
    lead_in = LeadIn(counts, model.order - 1).applied if model.cross_records else np.asarray
    return Network(features, ngrams, encoder, adopted, output, lead_in)


class Size:
    """This is the one count of weights and operations. It needs only the settings and the words' counts."""

    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        self._model, self._vocab_size = config.model, len(counts)
        self.layer = OUTPUT_LAYERS[config.softmax.name]
        self.output = self.layer.workload(config, counts)
        with torch.device("meta"):
            encoder = new_encoder(config.model)
        self.width = encoder.width
        self.encoder_shapes = [weight.shape for weight in encoder.parameters()]
        self.encoder_weights = sum(shape.numel() for shape in self.encoder_shapes)
        self.inputs, self.encoder_products = encoder.cost(config.model)

    @property
    def parameters(self) -> int:
        return self.network_parameters + self._model.ngram_rows * self._model.hidden

    @property
    def network_parameters(self) -> int:
        """Leave out the n-gram rows, which cost no operations, and grow with the text."""
        model, words = self._model, self._vocab_size
        output_rows = words + self.layer.is_sparse * self.output.dense
        feature_rows = 1 + words * (not model.tied) + model.buckets * model.subwords
        return self.encoder_weights + output_rows * (self.width + 1) + feature_rows * model.features

    @property
    def operations(self) -> float:
        """Count all the operations of training on a token."""
        rows = self.output.multiplied + self.output.gathered
        return _OPERATIONS_A_PRODUCT * (self.encoder_products + rows * (self.width + 1))

    @property
    def limiting_operations(self) -> int:
        """Count those in the output layer's matrix products and, if it is sparse, in the encoder's."""
        return _OPERATIONS_A_PRODUCT * self._products(self.output.multiplied, self.layer.is_sparse)

    @property
    def validation_cost(self) -> float:
        """Return the cost of validating on a token, as a share of that of training on one."""
        scored = self.output.dense or self._vocab_size
        return self._products(scored) / (3 * self._products(self.output.multiplied))

    def _products(self, rows: int, with_encoder: bool = True) -> int:
        return rows * self.width + (self.encoder_products if with_encoder else 0)
