"""The arguments and options that several commands share, and checks on their values."""

from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from distlm.errors import UserError

ModelPath = Annotated[
    str | None, Argument(metavar="MODEL", help="A model folder, a run folder or an ARPA file.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Fast = Annotated[
    bool, Option("--fast", help="Approximate: skip a network's normaliser, if it is close to 1.")
]
InferUnknown = Annotated[
    bool, Option("--infer-unknown", help="Guess an unknown word's features from its contexts and spelling.")
]
ShareUnknown = Annotated[
    bool, Option(help="Share the probability of <unk> among the words that it stands for. eval does not.")
]
Vectors = Annotated[
    str, Option("--vectors", metavar="input|output", help="The word features, or the output layer's rows.")
]


def require_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"there is no --{option} {value}; choose from {', '.join(choices)}")


def require_positive(**options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < 1:
            raise UserError(f"--{name.replace('_', '-')} {value} is not allowed: it must be at least 1")
