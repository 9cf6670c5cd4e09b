"""This is the schema of every manifest, with the upgrade from earlier formats that precedes its check.

`docs/formats.md` says what the keys mean. Keys that are not listed here are ignored.
"""

import hashlib
import json
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, NotRequired

import yaml
from typing_extensions import TypedDict  # Before Python 3.12, pydantic refuses the standard one.

from distlm.errors import DamagedError, UserError
from distlm.store.validation import Limit, check_shape
from distlm.tables import dotted

if TYPE_CHECKING:
    from distlm.store.folder import Folder

MANIFEST = "manifest.json"
FORMATS = {"data": 2, "model": 3, "run": 2, "sweep": 2}
"""Each kind of folder is written in this format. Every earlier format must remain readable."""

Count = Annotated[int, Limit(lambda value: 0 <= value < 2**53, "from 0 to 2^53")]
Size = Annotated[int, Limit(lambda value: 1 <= value < 2**53, "from 1 to 2^53")]
Amount = Annotated[float, Limit(lambda value: 0 <= value < 2**64, "from 0 to 2^64")]
Name = Annotated[str, Limit(lambda value: value and "\0" not in value, "a path")]


class Piece(TypedDict):
    """A piece holds the rows range(start, stop, step) of a tensor, in a file relative to the manifest."""

    tensor: str
    start: Count
    stop: Count
    step: NotRequired[Size]
    file: Name
    sha256: str


class _Tokenizer(TypedDict):
    name: str
    lowercase: bool
    fold_digits: bool
    sha256: NotRequired[str]
    rules: NotRequired[Size]


class _WithVocabulary(TypedDict):
    vocab_size: Size
    vocab_fingerprint: str
    tokenizer: _Tokenizer
    reading: dict[str, Any]


class _Totals(TypedDict):
    records: Count
    tokens: Count
    oov: Count


class _Shard(_Totals):
    file: Name
    sha256: str


class _Split(_Totals):
    bytes: NotRequired[Count]
    unknown_bytes: NotRequired[Count]
    text_fingerprint: NotRequired[str]
    shards: list[_Shard]


def _adds_up(split: _Split) -> bool:
    return split["tokens"] == sum(shard["tokens"] for shard in split["shards"])


class _SplitSettings(TypedDict):
    keep_copies: bool


class _Data(_WithVocabulary):
    split: _SplitSettings
    fingerprint: str
    block_tokens: Size
    hashes_in_footers: bool
    splits: Annotated[
        dict[str, Annotated[_Split, Limit(_adds_up, "as long as its shards")]],
        Limit(lambda splits: splits.keys() == {"train", "valid", "test"}, "train, valid and test alone"),
    ]


class _Model(_WithVocabulary):
    family: str
    model: dict[str, Any]
    pieces: list[Piece]
    sha256: str


class Network(TypedDict):
    """The neural family adds these keys. Its `model` is a `ModelConfig`, and any `training` a `Position`."""

    step: Count
    softmax: str
    normalizer_penalty: Amount
    settings: dict[str, Any]


class _Cache(TypedDict):
    size: Size
    sharpness: Amount
    forgetting: Amount


class MixtureModel(TypedDict):
    """This is the `model` of the mixture family."""

    weights: list[list[Amount]]
    weights_alone: NotRequired[list[list[Amount]]]
    cache: NotRequired[_Cache]


class _Choice(TypedDict, closed=True):
    key: str
    value: Any
    reason: str


class _Measured(TypedDict, closed=True):
    seconds: Amount
    tokens: Count
    tokens_per_second: Amount


_Derived = TypedDict("_Derived", {"data.tokens": Count})


class _Run(TypedDict):
    data: list[Name]
    data_fingerprint: str
    held_out_fingerprint: NotRequired[str]
    vocab_size: Size
    epochs: Amount
    settings: dict[str, Any]
    recipe: str | None
    choices: list[_Choice]
    measured: _Measured | None
    changes: list[dict[str, Any]]
    derived: NotRequired[_Derived]


class _Sweep(TypedDict):
    varied: list[str]
    points: dict[Name, dict[str, Any]]
    share: NotRequired[Annotated[list[Size], Limit(lambda share: len(share) == 2, "nodes and cores")]]


_SCHEMAS = {"data": _Data, "model": _Model, "run": _Run, "sweep": _Sweep}

# Earlier formats assumed these values. They are facts about stored files, and must not follow the defaults.
_MODEL = {
    "encoder": None,
    "window": 4,
    "averages": 3,
    "induction": 0,
    "cross_records": False,
    "ngram_rows": 0,
    "fast": False,
}
_TRAINING: dict[str, Any] = {
    **dotted({"model": _MODEL}),
    "softmax.context_words": 0,
    "softmax.block": None,
    "train.span": 1,
    "train.streams": 1,
    "train.late_rows": False,
    "train.word_dropout": 0.0,
    "train.join_records": 0.0,
    "train.tokens": None,
    "train.budget": None,
    "train.weights": [],
}
_RUN_NOTES: dict[str, Any] = {"data": [], "recipe": None, "choices": [], "measured": None, "changes": []}


def kind_of(manifest: Any, folder: "Folder") -> str | None:
    """Return the kind that a folder's manifest names, if it is one of distlm's. A newer format is refused."""
    match manifest:
        case {"kind": str(kind), "format": int(number)} if kind in FORMATS:
            if number > FORMATS[kind]:
                raise UserError(f"{folder} has format {number}, from a newer distlm; upgrade distlm")
            return kind
    return None


def checked(manifest: Any, kind: str, folder: "Folder") -> dict[str, Any]:
    """Return a folder's manifest in today's format, unless its kind, its checksum or any entry is wrong."""
    if (found := kind_of(manifest, folder)) != kind:
        what = f"a {found} folder" if found else "something else"
        raise DamagedError(f"{folder} is not a distlm {kind} folder: its {MANIFEST} describes {what}")
    check_shape(upgraded := _upgrade(manifest, folder), _SCHEMAS[kind], folder / MANIFEST)
    if kind == "model" and manifest["sha256"] != checksum(manifest):
        raise DamagedError(f"{folder / MANIFEST} is damaged: its checksum does not match")
    return upgraded | {"format": FORMATS[kind]}


def checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _upgrade(manifest: dict[str, Any], folder: "Folder") -> dict[str, Any]:
    """Add what the manifest's format left unsaid. One that is malformed is left for the schema to refuse."""
    match manifest:
        case {"kind": "model", "format": 1 | 2, "family": "neural", "model": dict(model)}:
            softmax = {"name": manifest.get("softmax")}
            softmax["normalizer_penalty"] = manifest.get("normalizer_penalty")
            known = {"model": _MODEL | model, "softmax": softmax}
            return {"reading": {}, "settings": dotted(known)} | manifest | {"model": known["model"]}
        case {"kind": "model", "format": 1 | 2}:
            return {"reading": {}} | manifest
        case {"kind": "data", "format": 1}:
            return {"reading": {}, "split": {"keep_copies": False}, "hashes_in_footers": False} | manifest
        case {"kind": "run", "format": 1, "settings": dict(), "parallel": dict(), "epochs": int() | float()}:
            return _RUN_NOTES | manifest | {"settings": _run_settings(manifest, folder)}
        case {"kind": "sweep", "format": 1, "points": dict(points)}:
            with suppress(TypeError):
                spelled = {name: _TRAINING | {"recipe": None} | point for name, point in points.items()}
                return manifest | {"points": spelled}
    return manifest


def _run_settings(manifest: dict[str, Any], run: "Folder") -> dict[str, Any]:
    """Format 1 lists only the settings that decide the result, and leaves the others to `config.yaml`."""
    others: dict[str, Any] = {"train.epochs": math.ceil(min(2**53, manifest["epochs"]))}
    with suppress(FileNotFoundError, yaml.YAMLError, LookupError, TypeError, AttributeError):
        config = yaml.safe_load(run.get("config.yaml"))
        others = {"tracking.tags": config["tracking"].pop("tags")} | dotted(config)
    asked = dotted({"parallel": manifest["parallel"]}) | {"train.tokens": manifest.get("tokens")}
    return _TRAINING | others | dict(manifest["settings"]) | asked
