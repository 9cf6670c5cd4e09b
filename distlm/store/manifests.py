"""This is the schema of every manifest, and the check against it. `docs/formats.md` says what the keys mean.

An earlier format is upgraded before it is checked. Keys that are not listed here are ignored.
"""

import hashlib
import json
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NotRequired, TypedDict

from distlm.errors import DamagedError, UserError
from distlm.store.shapes import Limit, check_shape
from distlm.store.upgrades import upgrade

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


_CheckedSplit = Annotated[
    _Split,
    Limit(
        lambda split: split["tokens"] == sum(shard["tokens"] for shard in split["shards"]),
        "as long as its shards",
    ),
]


class _SplitSettings(TypedDict):
    keep_copies: bool


class _Splits(TypedDict):
    train: _CheckedSplit
    valid: _CheckedSplit
    test: _CheckedSplit


class _Data(_WithVocabulary):
    split: _SplitSettings
    fingerprint: str
    block_tokens: Size
    hashes_in_footers: bool
    splits: Annotated[_Splits, Limit(lambda splits: len(splits) == 3, "train, valid and test alone")]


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


class _Choice(NamedTuple):
    key: str
    value: Any
    reason: str


class _Measured(NamedTuple):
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
    check_shape(upgraded := upgrade(manifest, folder), _SCHEMAS[kind], folder / MANIFEST)
    if kind == "model" and manifest["sha256"] != checksum(manifest):
        raise DamagedError(f"{folder / MANIFEST} is damaged: its checksum does not match")
    return upgraded | {"format": FORMATS[kind]}


def checksum(manifest: dict[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
