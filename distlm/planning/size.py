"""This module counts a model's parameters and operations from its settings, without building it."""

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.model.encoders import encoder_cost, encoder_size
from distlm.model.softmax import OUTPUT_LAYERS


def parameter_count(config: TrainConfig, vocab_size: int) -> int:
    model = config.model
    layer = OUTPUT_LAYERS[config.softmax.name]
    width, encoder = encoder_size(config.model)
    output_rows = vocab_size + layer.is_sparse * layer.workload(config, np.ones(vocab_size)).dense
    feature_rows = 1 + vocab_size * (not model.tied) + model.buckets * model.subwords
    return encoder + output_rows * (width + 1) + feature_rows * model.features


def operations_a_token(config: TrainConfig, counts: np.ndarray) -> float:
    """Count the operations of training on a token, which are six for each multiplication on the way up."""
    work, width = OUTPUT_LAYERS[config.softmax.name].workload(config, counts), encoder_size(config.model)[0]
    return 6 * (encoder_cost(config.model)[1] + (work.multiplied + work.gathered) * (width + 1))
