"""This expands the `bench.*` settings into points, each a method and a layout to time on one problem."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from distlm.config.schema import BASELINES, BenchConfig, TrainConfig
from distlm.data.dataset import Dataset, fingerprint
from distlm.data.synthetic import VOCAB_SIZE
from distlm.errors import UserError
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.parallel.layout import Layout
from distlm.store.folder import Folder
from distlm.training.identity import fixed_settings
from distlm.training.run import with_layout

ONE_PROCESS, DISTRIBUTED = ("cross_entropy", "chunked", "sparse"), ("ddp", "loss_parallel")

_ENDLESS_EPOCHS = 10**6


@dataclass(frozen=True)
class Point:
    method: str
    """The method is one of distlm's softmaxes, or a baseline."""
    layout: Layout
    data: str | None
    """This is the location of prepared data, or None for synthetic text."""
    vocab_size: int
    batch_size: int
    series: str
    """Points with the same series form one scaling curve."""
    scheme: str = "mesh"

    @property
    def is_baseline(self) -> bool:
        return self.method in BASELINES

    @property
    def softmax(self) -> str:
        return _softmax_of(self.method)

    @property
    def growth(self) -> float:
        """Return the power of the vocabulary size with which the work of a step grows."""
        return OUTPUT_LAYERS[self.softmax].growth

    @property
    def name(self) -> str:
        scheme = " hogwild" if self.scheme == "hogwild" else ""
        return self.method if self.is_baseline else f"distlm {self.method}{scheme}"

    def __str__(self) -> str:
        return f"{self.name} {self.layout.shape}, V={self.vocab_size:,}, batch {self.batch_size:,}"

    def config(self, base: BenchConfig) -> TrainConfig:
        settings = {name: getattr(base, name) for name in TrainConfig.__annotations__}
        settings["softmax"] = replace(base.softmax, name=self.softmax)
        settings["parallel"] = replace(base.parallel, scheme=self.scheme)
        settings["train"] = replace(
            base.train, batch_size=self.batch_size, epochs=_ENDLESS_EPOCHS, tokens=None
        )
        return with_layout(TrainConfig(**settings), self.layout)

    def key(self, base: BenchConfig, machines: object) -> str:
        """Hash all that affects the speed, so that repeats of one measurement have the same key."""
        config, text = self.config(base), self.data and Dataset(Folder(self.data)).fingerprint
        problem = [self.method, self.data, text, self.vocab_size, base.bench.seconds, config.train.log_every]
        settings = [fixed_settings(config), config.device, asdict(config.parallel), asdict(config.softmax)]
        return fingerprint([problem, settings, machines])


def points(config: BenchConfig, datasets: Sequence[Dataset], cores: int, node_cores: int) -> list[Point]:
    """List the points in the order of measuring, which keeps distlm next to its baselines on a problem."""
    grid, found = config.bench, list[Point]()
    if grid.scaling == "vocab" and datasets:
        raise UserError(
            "bench.scaling=vocab makes up its own words; leave DATA out, and set bench.vocab_sizes"
        )
    layouts = [_parse_layout(text, config) for text in grid.layouts] or _default_layouts(config, cores)
    softmaxes = grid.softmaxes or [config.softmax.name]
    model = config.model
    is_plain = not (model.tied or model.subwords or model.nonnegative or config.train.freeze_features)
    chosen = [name for name in grid.baselines if _softmax_of(name) in softmaxes]
    if chosen and not (is_plain and config.optimizer.name == "adamw"):
        raise UserError(
            "the baselines use AdamW and plain features; to time others, set 'bench.baselines=[]'"
        )
    sources: list[tuple[str | None, int]] = [(data.folders[0].location, data.vocab_size) for data in datasets]
    sources += [(None, size) for size in grid.vocab_sizes or ([] if datasets else [VOCAB_SIZE])]
    fewest = min(layout.cores for layout in layouts)

    for (data, size), batch, layout in itertools.product(
        sources, grid.batch_sizes or [config.train.batch_size], layouts
    ):
        grown = {"vocab": size, "batch": batch}
        if grid.scaling in grown:
            grown[grid.scaling] = grown[grid.scaling] * layout.cores // fewest
        if layout.vocab > grown["vocab"]:
            raise UserError(f"bench.layouts has {layout.vocab} shards for {grown['vocab']} words; use fewer")
        marks = {name: "+" * (name == grid.scaling) for name in grown}
        source = data.partition("?")[0].rstrip("/").rpartition("/")[2] if data else "Zipf"
        series = f"{source}, V={size:,}{marks['vocab']}, batch {batch:,}{marks['batch']}"
        baselines = _baselines(layout, chosen, node_cores)
        problem = data, grown["vocab"], grown["batch"], series
        for softmax, scheme in itertools.product(softmaxes, grid.schemes or [config.parallel.scheme]):
            shape = replace(layout, vocab=1, data=layout.workers) if scheme == "hogwild" else layout
            found.append(Point(softmax, shape, *problem, scheme))
        found += [Point(method, shape, *problem) for method, shape in baselines]
    return list(dict.fromkeys(found))


def _softmax_of(method: str) -> str:
    return "sampled" if method == "sparse" else "exact" if method in BASELINES else method


def _baselines(layout: Layout, baselines: Sequence[str], node_cores: int) -> Iterator[tuple[str, Layout]]:
    """Give each baseline as many cores as the layout has. A single process gets a node's at most."""
    one_process = replace(layout, vocab=1, data=1, threads=min(layout.cores, node_cores))
    shapes = dict.fromkeys(ONE_PROCESS, one_process)
    if layout.workers > 1:
        shapes["ddp"] = replace(layout, vocab=1, data=layout.workers)
        shapes["loss_parallel"] = replace(layout, vocab=layout.workers, data=1)
    return ((name, shapes[name]) for name in baselines if name in shapes)


def _parse_layout(text: str, config: BenchConfig) -> Layout:
    vocab, data, threads = [*map(int, text.split("x")), config.parallel.threads or 1][:3]
    return Layout(vocab, data, threads, config.device)


def _default_layouts(config: BenchConfig, cores: int) -> list[Layout]:
    """Return the layout that `parallel` fixes, or else 1, 2, 4 and more vocabulary shards while they fit."""
    data, threads = config.parallel.data or 1, config.parallel.threads or 1
    most = max(cores // (data * threads), 1)
    powers = [2**power for power in range(most.bit_length())]
    shards = [config.parallel.vocab] if config.parallel.vocab else powers
    return [Layout(vocab, data, threads, config.device) for vocab in shards]
