"""This predicts how fast one core will score with a model, before the model has been trained."""

import numpy as np

from distlm.config.schema import TrainConfig
from distlm.model.network import Size
from distlm.planning.costs import Speeds, roughly

_TOKENISED_SECONDS, _LOOKED_UP_SECONDS, _SCORED_SECONDS, _EXP_COST = 1.6e-7, 4e-10, 3e-8, 20
_BYTES_A_TOKEN = 4.5


def scoring_rates(config: TrainConfig, counts: np.ndarray, speeds: Speeds) -> dict[str, float]:
    """Return the tokens a second: exactly, and without the normaliser if the model allows that."""
    size, model = Size(config, counts), config.model
    product, slowness = speeds.seconds.product / 3, speeds.seconds.product / Speeds().seconds.product
    reading = _TOKENISED_SECONDS + _SCORED_SECONDS * (model.order + size.inputs / 16)
    states = size.encoder_products * product + slowness * reading
    seconds = {"exact": states + (size.output.dense or len(counts)) * (size.width + 1 + _EXP_COST) * product}
    if config.softmax.normalizer_penalty:
        is_tabulated = model.encoder in (None, "tanh") and model.layers == 1 and not model.direct
        is_tabulated &= model.fast or not model.ngram_rows
        looked_up = _TOKENISED_SECONDS + _LOOKED_UP_SECONDS * (model.order - 1) * model.hidden
        seconds["fast"] = slowness * looked_up if is_tabulated else states
    return {way: 1 / each for way, each in seconds.items()}


def scoring_note(rates: dict[str, float], is_fast: bool) -> str:
    """Say how fast a model will score by default, and then in the other way."""

    def told(way: str, option: str = "") -> str:
        hours = roughly(1e12 / _BYTES_A_TOKEN / rates[way] / 3600)
        return f"{roughly(rates[way]):,.0f} tokens/s{option} ({hours:,.0f} core-hours a terabyte)"

    if is_fast and "fast" in rates:
        return f"one core should score about {told('fast')}, or {told('exact', ' with --no-fast')}"
    other = f", or {told('fast', ' with --fast')}" if "fast" in rates else ""
    return f"one core should score about {told('exact')}{other}; for a filter, see recipe=fast"
