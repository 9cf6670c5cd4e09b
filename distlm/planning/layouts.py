"""Chooses the parts of a run's layout that the user has not fixed."""

import itertools
from collections.abc import Sequence

from distlm.config.schema import ParallelConfig, TrainConfig
from distlm.errors import UserError
from distlm.network.softmax import check_shards
from distlm.parallel.layout import Hardware, Layout
from distlm.planning.costs import Job, Speeds

_MIN_SPEEDUP = 1.1  # more workers have to be this much faster to be worth starting


def check_layout(config: TrainConfig, vocab_size: int) -> None:
    check_shards(config.parallel.vocab or 1, config.softmax.name, vocab_size)


def candidates(config: ParallelConfig, most_shards: int, hardware: Hardware) -> list[Layout]:
    """Return the layouts that keep what the user fixed and fit the hardware, or the smallest if none fits."""
    total = hardware.nodes * hardware.cores

    def choices(fixed: int | None, most: int) -> list[int]:
        sizes = {*(2**power for power in range(total.bit_length())), hardware.nodes, hardware.cores, total}
        return [fixed] if fixed else sorted({1} | {size for size in sizes if 1 <= size <= most})

    shapes = itertools.product(
        choices(config.vocab, most_shards),
        choices(config.data, total),
        choices(config.threads, hardware.cores),
    )
    layouts = [Layout(*shape) for shape in shapes]
    fitting = [each for each in layouts if each.workers <= hardware.slots(each.threads)]
    return fitting or layouts[:1]


def fastest(job: Job, layouts: Sequence[Layout], hardware: Hardware, speeds: Speeds) -> Layout:
    """Return the layout with the fewest workers, and then cores, among those that are nearly the fastest."""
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

    def default_layout(self, hardware: Hardware, gpus: int) -> Layout:
        """Choose by typical speeds, not measured ones, so that the same command gets the same layout."""
        config = self.config
        if config.parallel.scheme == "hogwild":
            threads = config.parallel.threads or 1
            return Layout(1, config.parallel.data or max(hardware.cores // threads, 1), threads)
        if config.parallel.is_elastic:
            slots = gpus if config.device == "cuda" else hardware.slots(config.parallel.threads or 1)
            return self.elastic_layout(config.parallel, slots, hardware)
        if config.device == "cuda":
            data = config.parallel.data or 1
            vocab = config.parallel.vocab or max(1, min(gpus // data, self.most_shards))
            return Layout(vocab, data, config.parallel.threads or 1, "cuda")
        layouts = candidates(config.parallel, self.most_shards, hardware)
        if config.parallel.shard_features:  # the user is short of memory, which only vocabulary shards save
            most = max(layout.vocab for layout in layouts)
            layouts = [layout for layout in layouts if layout.vocab == most]
        return fastest(self, layouts, hardware, Speeds())

    def elastic_layout(self, config: ParallelConfig, slots: int, hardware: Hardware) -> Layout:
        """Take as many workers as have a slot, within the bounds, and give them their fastest shape."""
        counts = config.worker_counts()
        workers = max([counts[0], *(count for count in counts if count <= slots)])
        layouts = [
            Layout(vocab, workers // vocab, config.threads or 1, self.config.device)
            for vocab in range(1, min(workers, self.most_shards) + 1)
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
