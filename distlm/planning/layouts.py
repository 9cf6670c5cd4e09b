"""This module chooses the parts of a run's layout that the user has not fixed.

When the layout needs more memory than there is, it finds the setting that makes it so.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np

from distlm.config.schema import ParallelConfig, TrainConfig, with_values
from distlm.config.values import check
from distlm.errors import UserError
from distlm.model.softmax import check_shards
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import IDLE_WORKER_BYTES, Job, Speeds
from distlm.tables import dotted

_MIN_SPEEDUP = 1.1  # more workers have to be this much faster to be worth starting
_NEARLY = 1.1
USABLE_MEMORY = 0.8  # The rest is for the driver, Ray, and the copies that a checkpoint makes.
_PLANNERS = 8  # A GPU gets so many threads to plan its steps, if there are the cores.
_AXES = "vocab", "data", "threads"
_SIZES = "model.", "softmax.", "train.batch_size"
_SHARED_BYTES = IDLE_WORKER_BYTES // 2  # Workers share the pages of their libraries, at most about so many.


def check_layout(config: TrainConfig, vocab_size: int) -> None:
    check_shards(config.parallel.vocab or 1, vocab_size)


def candidates(job: Job, hardware: Hardware) -> list[Layout]:
    """Return the layouts that keep what the user fixed and fit the hardware, or the smallest if none fits."""
    config, total = job.config.parallel, hardware.nodes * hardware.cores

    def choices(fixed: int | None, most: int) -> list[int]:
        sizes = {2**power for power in range(total.bit_length())}
        sizes |= {hardware.nodes, total, hardware.gpus}
        sizes |= {hardware.numa_threads, hardware.slots(hardware.numa_threads)}
        return [fixed] if fixed else sorted({1} | {size for size in sizes if 1 <= size <= most})

    threads = choices(config.threads, hardware.cores if config.data else hardware.numa_threads)
    if job.config.device == "cuda":
        hardware = replace(hardware, gpus=hardware.gpus or 1)  # An autoscaler may still add one.
        threads = [config.threads or max(min(total // hardware.gpus, hardware.cores, _PLANNERS), 1)]
    vocab = choices(config.vocab, 1 if job.layer.is_sparse else job.vocab_size)
    shapes = itertools.product(vocab, choices(config.data, total), threads)
    layouts = [Layout(*shape, job.config.device) for shape in shapes]
    fitting = [layout for layout in layouts if layout.workers <= hardware.slots(layout.threads)]
    return fitting or layouts[:1]


def fastest(job: Job, layouts: Sequence[Layout], hardware: Hardware, speeds: Speeds) -> Layout:
    """Return the layout with the fewest workers, and then cores, among those that are nearly the fastest.

    Only layouts that fit in memory count. If none does, those that need about the least do.
    """
    needed = {layout: job.node_bytes(layout, hardware) for layout in layouts}
    room = max(USABLE_MEMORY * hardware.room(layouts[0]), _NEARLY * min(needed.values()))
    layouts = [layout for layout in layouts if needed[layout] <= room]
    seconds = {layout: job.estimate(layout, hardware, speeds).seconds for layout in layouts}
    near = [layout for layout in layouts if seconds[layout] <= _MIN_SPEEDUP * min(seconds.values())]
    return min(near, key=lambda layout: (layout.workers, layout.cores, seconds[layout]))


def least_layout(config: TrainConfig) -> Layout:
    """Return the smallest layout that the settings allow, for when there is no data to choose one by."""
    parallel = config.parallel
    vocab, data = parallel.vocab or 1, parallel.data or 1
    if parallel.is_elastic:
        workers = parallel.worker_counts()[0]
        vocab = parallel.vocab or workers // data
        data = workers // vocab
    return Layout(vocab, data, parallel.threads or 1, config.device)


class LayoutChooser(Job):
    """Chooses layouts for a job, by its cost model."""

    def default_layout(self, hardware: Hardware) -> Layout:
        """Choose by typical speeds, not measured ones, so that the same command gets the same layout."""
        config = self.config
        if config.parallel.scheme == "hogwild":
            threads = config.parallel.threads or 1
            return Layout(1, config.parallel.data or max(hardware.cores // threads, 1), threads)
        if config.parallel.is_elastic:
            slots = hardware.gpus if config.device == "cuda" else hardware.slots(config.parallel.threads or 1)
            return self.elastic_layout(config.parallel, slots, hardware)
        layouts = candidates(self, hardware)
        if config.parallel.shard_features:  # The user is short of memory, so count on no more than is needed.
            hardware = replace(hardware, node_bytes=0, gpu_bytes=0)
        return fastest(self, layouts, hardware, Speeds.typical(config.device))

    def elastic_layout(self, config: ParallelConfig, slots: int, hardware: Hardware) -> Layout:
        """Take as many workers as have a slot, within the bounds, and give them their fastest shape."""
        counts = config.worker_counts()
        workers = max([counts[0], *(count for count in counts if count <= slots)])
        layouts = [
            Layout(vocab, workers // vocab, config.threads or 1, self.config.device)
            for vocab in range(1, min(workers, self.vocab_size) + 1)
            if workers % vocab == 0
            and config.vocab in (None, vocab)
            and config.data in (None, workers // vocab)
        ]
        if not layouts:
            raise UserError(
                f"{workers} workers make more shards than there are words; lower parallel.max_workers"
            )
        if config.shard_features or self.config.device == "cuda":
            return layouts[-1]
        return fastest(self, layouts, hardware, Speeds())

    def worker_bytes(self, layout: Layout) -> float:
        """Return the main memory that a worker will take, or 0 where that is not known."""
        return self.memory_bytes(layout) if layout.device == "cpu" else 0


def check_memory(config: TrainConfig, counts: np.ndarray, layout: Layout, supply: float) -> None:
    """Refuse a layout whose workers clearly need more than `supply` bytes together."""
    if layout.device == "cpu" and (need := _needed_bytes(config, counts, layout)) > supply:
        key = _costliest_setting(config, counts, layout, _AXES)
        cure = f"lower {key}" if key else "prepare the data with a lower vocab.max_size, or use a cluster"
        raise UserError(
            f"the run needs {need / 2**30:.3g} GiB of memory, and this machine has {supply / 2**30:.3g}; "
            f"{cure}"
        )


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
