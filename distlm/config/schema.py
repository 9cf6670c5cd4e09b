"""This declares every setting's type, default and limits. `docs/configuration.md` says what each does."""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar

from distlm.config.values import (
    ABOVE_ZERO,
    Count,
    Fraction,
    Integer,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seconds,
    among,
    at_least,
    at_most,
    between,
    one_of,
)
from distlm.errors import UserError
from distlm.store.validation import Limit

Config = TypeVar("Config")

MOST_WORKERS = 1024
_MOST_WEIGHTS = 2**50
VAST = 1e100
"""A number of this size serves for "no limit", and still leaves room for arithmetic."""
SOFTMAXES = {"choices": ("exact", "sampled", "tree")}
"""These output layers are built in. The network's registry checks the name, so that others can be added."""
DEVICES = "cpu", "cuda"
SCHEMES = ("mesh", "hogwild")
BASELINES = ("cross_entropy", "chunked", "ddp", "loss_parallel", "sparse")
"""The last is for the sampled softmax, and runs only when it is asked for."""
Budget = Annotated[Seconds, Limit(lambda time: 1 <= time <= 86_400_000, "from 1s to 1000d")]
_LAYOUT = Limit(re.compile(r"[1-9]\d*(x[1-9]\d*){1,2}").fullmatch, "VOCABxDATA or VOCABxDATAxTHREADS")


@dataclass
class RayConfig:
    address: str | None = None
    wait_seconds: Annotated[Seconds, ABOVE_ZERO] = 60.0


@dataclass
class ReadingConfig:
    format: str = one_of("auto", "text", "jsonl", "parquet", "arrow", "csv", "tsv", "conllu", "kaldi", "warc")
    encoding: str = "utf-8"
    text_field: str = "text"
    split_lines: bool = False
    record: str = one_of("auto", "line", "paragraph", "file")
    wrap: Annotated[int, between(16, 2**20)] | None = None
    keep_blank: bool = False
    quoting: bool = True
    skip_bad: bool = False

    @property
    def joins_lines(self) -> bool:
        return self.record in ("paragraph", "file")

    def check(self) -> None:
        for other in ("keep_blank", "split_lines", "wrap"):
            if self.joins_lines and getattr(self, other):
                raise UserError(f"record={self.record} joins lines, and {other} keeps them apart; drop one")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError as error:
            cure = "try utf-8, cp1252 or utf-16"
            raise UserError(f"encoding={self.encoding} is not a text encoding; {cure}") from error


@dataclass
class TokenizerConfig:
    name: str = one_of("words", "whitespace", "hf")
    path: str | None = None
    lowercase: bool = False
    fold_digits: bool = False

    def check(self) -> None:
        if (self.name == "hf") != bool(self.path):
            raise UserError(
                "tokenizer=hf and tokenizer.path go together; the path is a tokenizer.json or a hub name"
            )


@dataclass
class VocabConfig:
    min_count: NonNegativeInt = 2
    max_size: Annotated[Integer, at_least(3)] | None = None
    count_on: str = one_of("train", "all")
    source: str | None = None


@dataclass
class SplitConfig:
    valid: Fraction = 0.05
    test: Fraction = 0.05
    keep_copies: bool = False

    def check(self) -> None:
        if self.valid + self.test >= 1:
            raise UserError("split.valid and split.test leave nothing to train on; keep their sum below 1")


@dataclass
class PrepareConfig(ReadingConfig):
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    vocab: VocabConfig = field(default_factory=VocabConfig)
    split: SplitConfig = field(default_factory=SplitConfig)
    word_field: str | None = None
    contexts: str = one_of("neighbors", "tree")
    workers: PositiveInt | None = None
    ray: RayConfig = field(default_factory=RayConfig)


@dataclass
class MeshConfig:
    vocab: PositiveInt = 1
    data: PositiveInt = 1
    threads: PositiveInt = 1


@dataclass
class EvalConfig(ReadingConfig):
    # None stands for the setting with which the model's training text was read.
    split_lines: bool | None = None  # type: ignore[assignment]
    keep_blank: bool | None = None  # type: ignore[assignment]
    cross_records: bool = True
    device: str = one_of(*DEVICES)
    parallel: MeshConfig = field(default_factory=MeshConfig)
    ray: RayConfig = field(default_factory=RayConfig)


@dataclass
class ScoreConfig(ReadingConfig):
    split_lines: bool | None = None  # type: ignore[assignment]
    device: str = one_of(*DEVICES)
    workers: PositiveInt | None = None
    ray: RayConfig = field(default_factory=RayConfig)


@dataclass
class RescoreConfig(ReadingConfig):
    id_field: str = "id"
    score_field: str = "score"
    list_size: PositiveInt | None = None
    reference_format: str = one_of("auto", "lines", "jsonl", "parquet", "arrow", "csv", "tsv")
    reference_field: str | None = None

    def check(self) -> None:
        super().check()
        if self.wrap:
            raise UserError(f"wrap={self.wrap} would cut hypotheses apart; drop it")


@dataclass
class CompleteConfig(ReadingConfig):
    text_field: str = "question"
    candidates: list[Annotated[str, Limit(bool, "a column's name")]] = field(default_factory=list)


@dataclass
class NeighborsConfig(ReadingConfig):
    pass


@dataclass
class NgramConfig:
    smoothing: str = one_of("kneser_ney", "interpolated", "classes", "katz", "additive")
    order: Annotated[int, between(1, 256)] | None = None
    classes: Annotated[int, between(4, 5000)] = 500
    delta: PositiveFloat = 1.0
    prune: list[Annotated[int, Limit(lambda count: 0 <= count < 2**62, "a count, from 0 up")]] = field(
        default_factory=list
    )
    memory_mib: Annotated[int, between(8, 2**17)] = 512
    workers: PositiveInt | None = None
    ray: RayConfig = field(default_factory=RayConfig)

    @property
    def levels(self) -> int:
        return self.order or (5 if self.smoothing == "kneser_ney" else 3)

    def check(self) -> None:
        if any(self.prune) and self.smoothing in ("interpolated", "additive"):
            raise UserError(f"smoothing={self.smoothing} cannot be pruned; use kneser_ney, classes or katz")
        if any(self.prune[:1]):
            raise UserError(
                "prune starts with 0, for the words; drop rare words with prepare's vocab.min_count"
            )
        if self.prune != sorted(self.prune) or len(self.prune) > self.levels:
            raise UserError(f"prune takes up to {self.levels} counts that do not fall, as in prune=[0,0,1]")


@dataclass
class ModelConfig:
    order: Annotated[int, between(2, 256)] = 6
    features: PositiveInt = 128
    hidden: NonNegativeInt = 128
    direct: bool = False
    dropout: Annotated[float, between(0, 0.99)] = 0.15
    layers: Annotated[int, between(1, 64)] = 1
    tied: bool = False
    subwords: bool = False
    buckets: Annotated[int, between(MOST_WORKERS, 2**31 - 1)] = 2**16
    nonnegative: bool = False
    encoder: str | None = None
    window: Annotated[int, between(1, 128)] = 4
    averages: Annotated[int, between(1, 16)] = 3
    induction: Annotated[int, between(0, 4)] = 0
    cross_records: bool = False
    ngram_rows: Annotated[int, between(0, 2**31 - 1)] = 0
    fast: bool = False

    @property
    def sees_far(self) -> bool:
        return self.encoder in ("long", "deep")

    def check(self) -> None:
        widest = max(self.order * self.features, self.hidden * (self.layers > 1))
        if widest * max(self.hidden, 1) > _MOST_WEIGHTS:
            key = "features" if self.features > self.hidden else "hidden"
            raise UserError(f"model.{key}={getattr(self, key)} makes a layer that no machine holds; lower it")
        if self.hidden == 0 and self.layers > 1:
            raise UserError(f"model.layers={self.layers} needs hidden units; set model.hidden above 0")
        if self.encoder == "tanh" and self.layers > 1:
            raise UserError(f"model.layers={self.layers} needs model.encoder=highway; drop model.encoder")
        if self.ngram_rows and (self.order < 4 or not self.hidden):
            raise UserError("model.ngram_rows needs model.hidden above 0, and a model.order of 4 or more")
        if self.sees_far and (self.direct or not self.hidden):
            raise UserError(
                f"model.encoder={self.encoder} needs model.hidden above 0, and model.direct=false"
            )
        if self.sees_far and self.order <= (near := max(self.window, self.induction - 1)) + 2:
            cure = f"raise model.order, for example to {min(self.window + 61, 256)}"
            raise UserError(f"model.encoder={self.encoder} would hardly see past {near} words; {cure}")
        if self.hidden == 0 and not self.direct:
            raise UserError("model.hidden=0 cuts the output off from the context; add model.direct=true")


@dataclass
class SoftmaxConfig:
    name: str = field(default="exact", metadata=SOFTMAXES)
    samples: PositiveInt = 512
    block: PositiveInt | None = None
    context_words: Annotated[int, between(0, 255)] = 0
    normalizer_penalty: Annotated[NonNegativeFloat, at_most(1e12)] = 0.0
    precision: str = one_of("auto", "float32", "bfloat16")
    scratch_mib: Annotated[PositiveFloat, at_most(VAST)] | None = None


@dataclass
class OptimizerConfig:
    name: str = one_of("adamw", "sgd", "muon")
    lr: Annotated[PositiveFloat, between(1e-300, 1e18)] | None = None
    weight_decay: NonNegativeFloat | None = None
    warmup_steps: NonNegativeInt = 100
    schedule: str = one_of("linear", "inverse")
    slowdown: NonNegativeFloat = 1e-8


@dataclass
class ParallelConfig:
    scheme: str = one_of(*SCHEMES)
    vocab: PositiveInt | None = None
    data: PositiveInt | None = None
    threads: PositiveInt | None = None
    shard_features: bool = False
    placement: str = one_of("packed", "spread")
    min_workers: PositiveInt | None = None
    max_workers: Annotated[int, between(1, MOST_WORKERS)] | None = None

    @property
    def is_elastic(self) -> bool:
        return self.max_workers is not None

    @property
    def strategy(self) -> str:
        """Return `placement`, or "together" if the workers must share a node."""
        return "together" if self.scheme == "hogwild" else self.placement

    def worker_counts(self) -> list[int]:
        """List the numbers of workers that an elastic run may have, in rising order."""
        counts = range(self.min_workers or 1, (self.max_workers or 0) + 1)
        return [count for count in counts if count % (self.vocab or self.data or 1) == 0]

    def check(self) -> None:
        if self.scheme == "hogwild":
            clashes = {"vocab": (self.vocab or 1) > 1, "placement": self.placement == "spread"}
            for key, clash in (clashes | {"max_workers": self.is_elastic}).items():
                if clash:
                    raise UserError(
                        f"parallel=hogwild keeps the whole model on one node; drop parallel.{key}, "
                        "and count the workers with parallel.data"
                    )
        if self.min_workers and not self.is_elastic:
            raise UserError("parallel.min_workers needs parallel.max_workers; set both for an elastic layout")
        if self.is_elastic and self.vocab and self.data:
            raise UserError(
                "parallel.vocab and parallel.data leave an elastic layout nothing to change; "
                "drop one of them, or parallel.max_workers"
            )
        if self.is_elastic and not self.worker_counts():
            raise UserError(
                f"no layout has from {self.min_workers or 1} to {self.max_workers} workers; "
                "raise parallel.max_workers, or lower parallel.min_workers, parallel.vocab or parallel.data"
            )


@dataclass
class LoopConfig:
    batch_size: PositiveInt = 256
    span: Annotated[int, between(1, 4096)] = 1
    streams: Annotated[int, between(1, 256)] = 1
    late_rows: bool = False
    epochs: PositiveInt = 8
    tokens: Count | None = None
    budget: Budget | None = None
    weights: list[Annotated[PositiveFloat, at_most(VAST)]] = field(default_factory=list)
    count_floor: Annotated[NonNegativeFloat, at_most(VAST)] = 1.0
    word_dropout: Fraction = 0.0
    join_records: Fraction = 0.0
    patience: PositiveFloat | None = 2.0
    max_steps: Count | None = None
    max_time: Annotated[Seconds, ABOVE_ZERO] | None = None
    log_every: PositiveInt = 100
    init_from: str | None = None
    init_features: str | None = None
    freeze_features: bool = False

    def check(self) -> None:
        if self.init_from and self.init_features:
            raise UserError("train.init_from and train.init_features both give the features; drop one")
        if self.freeze_features and not (self.init_from or self.init_features):
            raise UserError(
                "train.freeze_features would keep random features; add train.init_features=lsi or a file"
            )


@dataclass
class ValidationConfig:
    every_steps: PositiveInt | None = None
    max_tokens: Count | None = None


@dataclass
class CheckpointConfig:
    every_steps: PositiveInt | None = None
    every_seconds: Annotated[Seconds, ABOVE_ZERO] | None = 300.0
    buffer_mib: Annotated[NonNegativeFloat, at_most(VAST)] = 1024.0


@dataclass
class RecoveryConfig:
    max_restarts: NonNegativeInt = 3
    silence_seconds: Annotated[Seconds, at_least(1)] = 20.0


@dataclass
class TrackingConfig:
    enabled: bool = True
    uri: str | None = None
    experiment: str | None = None
    run_name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    log_model: bool = False
    register_as: Annotated[str, Limit(re.compile("[^/:]+").fullmatch, "a name without / or :")] | None = None

    @property
    def wants_model(self) -> bool:
        return self.log_model or self.register_as is not None

    def check(self) -> None:
        if self.wants_model and not self.enabled:
            raise UserError(
                "tracking.log_model and tracking.register_as need MLflow; drop tracking.enabled=false"
            )
        for key in self.tags:
            if not re.fullmatch(r"\w[\w. -]{0,249}", key):
                raise UserError(
                    f"MLflow refuses the key {key!r} of tracking.tags; use letters, digits, _, . and -"
                )


@dataclass
class TrainConfig:
    data: Annotated[Any, Limit(lambda value: not isinstance(value, dict), "a path or a list of paths")] = None
    run: str | None = None
    seed: int = 0
    device: str = one_of(*DEVICES)
    model: ModelConfig = field(default_factory=ModelConfig)
    softmax: SoftmaxConfig = field(default_factory=SoftmaxConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    train: LoopConfig = field(default_factory=LoopConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    recovery: RecoveryConfig = field(default_factory=RecoveryConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)

    @property
    def data_paths(self) -> list[str]:
        paths = self.data if isinstance(self.data, list) else [self.data]
        return [str(path) for path in paths if path is not None]

    def check(self) -> None:
        if self.parallel.scheme == "hogwild" and self.device != "cpu":
            raise UserError("parallel=hogwild shares main memory; use device=cpu, or parallel=mesh")
        if self.parallel.scheme == "hogwild" and self.train.late_rows:
            raise UserError(
                "parallel=hogwild has no rows to exchange; use train.late_rows=false, or parallel=mesh"
            )
        if self.train.freeze_features and self.model.tied:
            raise UserError(
                "train.freeze_features would freeze the output layer too under model.tied; "
                "drop it, or set model.tied=false, also in training any model to start from"
            )
        if self.train.init_features and self.model.nonnegative:
            raise UserError(
                "train.init_features may have negative values, which model.nonnegative forbids; drop one"
            )


@dataclass
class SyncConfig:
    tracking: TrackingConfig = field(default_factory=TrackingConfig)


@dataclass
class GridConfig:
    layouts: list[Annotated[str, _LAYOUT]] = field(default_factory=list)
    vocab_sizes: list[Annotated[Integer, at_least(3)]] = field(default_factory=list)
    batch_sizes: list[PositiveInt] = field(default_factory=list)
    softmaxes: list[str] = field(default_factory=list, metadata=SOFTMAXES)
    schemes: list[Annotated[str, among(SCHEMES)]] = field(default_factory=list, metadata={"choices": SCHEMES})
    baselines: list[Annotated[str, among(BASELINES)]] = field(
        default_factory=lambda: list(BASELINES[:-1]), metadata={"choices": BASELINES}
    )
    scaling: str = one_of("strong", "vocab", "batch")
    repeats: PositiveInt = 3
    seconds: Annotated[Seconds, ABOVE_ZERO] = 5.0
    budgets: list[Budget] = field(default_factory=list)


@dataclass
class BenchConfig(TrainConfig):
    bench: GridConfig = field(default_factory=GridConfig)

    def of_training(self) -> TrainConfig:
        return TrainConfig(**{name: getattr(self, name) for name in TrainConfig.__annotations__})

    def check(self) -> None:
        super().check()
        if self.train.weights:
            raise UserError("bench does not mix data sets; drop train.weights")
        for scheme in self.bench.schemes or [self.parallel.scheme]:
            if scheme == "hogwild" and (self.device, self.parallel.placement) != ("cpu", "packed"):
                raise UserError("hogwild runs on one node's CPUs; drop it, or device and parallel.placement")


@dataclass
class ClusterConfig:
    nodes: PositiveInt = 1
    cores: Annotated[int, between(1, 2**16)] | None = None
    memory_gib: Annotated[PositiveFloat, at_most(VAST)] | None = None
    link_gbps: PositiveFloat = 10.0
    gpus: Annotated[int, between(1, 2**10)] = 1
    gpu_tflops: Annotated[PositiveFloat, between(0.1, 1e6)] = 300.0
    gpu_gib: Annotated[PositiveFloat, at_most(VAST)] = 40.0


@dataclass
class CorpusConfig:
    tokens: Count | None = None
    vocab_size: Annotated[Count, at_most(10**7)] | None = None


@dataclass
class PlanConfig(TrainConfig):
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    corpus: CorpusConfig = field(default_factory=CorpusConfig)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of some settings with new values, which are given by dotted key."""
    for key, value in values.items():
        name, _, rest = key.partition(".")
        inner = with_values(getattr(config, name), {rest: value}) if rest else value
        config = replace(config, **{name: inner})  # type: ignore[type-var]
    return config


def as_typed(value: Any) -> str:
    """Spell a value as it is written in an override."""
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
