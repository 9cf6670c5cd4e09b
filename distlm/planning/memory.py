"""This module refuses a run that is too large for this machine, and finds the setting that makes it so."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np

from distlm.config.limits import check
from distlm.config.schema import TrainConfig, with_values
from distlm.errors import UserError
from distlm.parallel.layout import Layout
from distlm.planning.costs import IDLE_WORKER_BYTES, Job
from distlm.tables import dotted

_AXES = "vocab", "data", "threads"
_SIZES = "model.", "softmax.", "train.batch_size"
_SHARED_BYTES = IDLE_WORKER_BYTES // 2  # Workers share the pages of their libraries, at most about so many.


def check_memory(config: TrainConfig, counts: np.ndarray, layout: Layout, supply: float) -> None:
    """Refuse a layout whose workers clearly need more than `supply` bytes together."""
    if layout.device == "cpu" and (need := _needed_bytes(config, counts, layout)) > supply:
        shortage = (
            f"the run needs {need / 2**30:.3g} GiB of memory, and this machine has {supply / 2**30:.3g}"
        )
        key = _costliest_setting(config, counts, layout, _AXES)
        cure = f"lower {key}" if key else "prepare the data with a lower vocab.max_size, or use a cluster"
        raise UserError(f"{shortage}; {cure}")


def shortage_cure(config: TrainConfig, counts: np.ndarray, layout: Layout, is_local: bool) -> str:
    """Advise a run whose worker has run out of memory. Fewer workers help only if they share a machine."""
    key = _costliest_setting(config, counts, layout, _AXES if is_local and layout.device == "cpu" else ())
    if key and key.startswith("parallel."):
        return f"lower {key}"
    smaller = f"lower {key} in a new --run" if key else "prepare the data with a lower vocab.max_size"
    return f"{smaller}, or use more nodes or GPUs with parallel.vocab and parallel.shard_features=true"


def _costliest_setting(
    config: TrainConfig, counts: np.ndarray, layout: Layout, axes: Sequence[str]
) -> str | None:
    """Return the setting or axis whose default would save the most memory, if that is a tenth or more."""
    needs: dict[str | None, float] = {None: 0.9 * _needed_bytes(config, counts, layout)}
    for axis in axes:
        needs[f"parallel.{axis}"] = _needed_bytes(config, counts, replace(layout, **{axis: 1}))  # type: ignore[arg-type]
    values = dotted(asdict(config))
    for key, default in dotted(asdict(TrainConfig())).items():
        if key.startswith(_SIZES) and type(default) is int and values[key] > default:
            with suppress(UserError):  # The default may not go with the other settings.
                check(smaller := with_values(config, {key: default}))
                needs[key] = _needed_bytes(smaller, counts, layout)
    return min(needs, key=needs.__getitem__)


def _needed_bytes(config: TrainConfig, counts: np.ndarray, layout: Layout) -> float:
    # Each of Hogwild's workers holds the whole model while it starts.
    alone = replace(layout, data=1) if config.parallel.scheme == "hogwild" else layout
    return layout.workers * (Job(config, counts).memory_bytes(alone) - _SHARED_BYTES)
