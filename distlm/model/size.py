"""This is the one count of a network's weights and operations. It needs only the settings and the counts."""

import numpy as np
import torch

from distlm.config.schema import TrainConfig
from distlm.model.encoders import new_encoder
from distlm.model.softmax import OUTPUT_LAYERS

_OPERATIONS_A_PRODUCT = 6  # A multiplication and an addition, once on the way up and twice on the way down.


class Size:
    def __init__(self, config: TrainConfig, counts: np.ndarray) -> None:
        self._model, self._vocab_size = config.model, len(counts)
        self.layer = OUTPUT_LAYERS[config.softmax.name]
        self.output = self.layer.workload(config, counts)
        with torch.device("meta"):
            encoder = new_encoder(config.model)
        self.width = encoder.width
        self.encoder_weights = sum(weight.numel() for weight in encoder.parameters())
        self.inputs, self.encoder_products = encoder.cost(config.model)

    @property
    def parameters(self) -> int:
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
