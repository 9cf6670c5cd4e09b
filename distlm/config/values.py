"""These are the kinds of value that settings take, with their limits, and the check of settings against them.

Times and counts may be written with units, as in `train.budget=1h30m` and `train.tokens=2.5B`.
"""

import math
import re
from dataclasses import field, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from distlm.store.validation import Limit, validated

_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_SECONDS = {"d": 86_400, "h": 3600, "min": 60, "ms": 0.001, "m": 60, "s": 1}
_TIME_PART = re.compile(rf"({_NUMBER}) ?({'|'.join(_SECONDS)}) ?")
_MULTIPLES = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9, "G": 10**9, "T": 10**12}
_LONGEST_TEXT, _MOST_COUNT = 64, 10**15


def check(config: Any, prefix: str = "", combinations: bool = True) -> None:
    """Convert any units, and refuse a value outside its limits or a combination that makes no sense."""
    vars(config).update(vars(validated(config, type(config), prefix)))
    sections = [*filter(is_dataclass, vars(config).values()), config]
    for section in sections if combinations else ():
        if hasattr(section, "check"):
            section.check()


def at_least(least: int) -> Limit:
    return Limit(lambda value: value >= least, f"at least {least}")


def at_most(most: float) -> Limit:
    return Limit(lambda value: value <= most, f"at most {most:g}")


def between(least: float, most: float) -> Limit:
    return Limit(lambda value: least <= value <= most, f"from {least} to {most}")


def among(choices: tuple[str, ...]) -> Limit:
    return Limit(choices.__contains__, " or ".join(choices))


def one_of(*choices: str) -> Any:
    """Declare a setting whose default is the first of its choices. Hydra takes no `Literal` type."""
    return field(default=choices[0], metadata={"choices": choices, "pattern": f"^({'|'.join(choices)})$"})


def seconds_in(key: str, value: Any) -> float:
    """Read a time that was given for `key`. A bare number is in seconds."""
    return float(validated(value, Seconds, key))


def as_time(seconds: float) -> str:
    """Spell a time roughly, in a form that `seconds_in` reads."""
    whole = round(seconds)
    if whole < 120:
        return f"{seconds:.2g}s" if whole < 10 else f"{whole}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 10:
        return f"{round(seconds / 86_400, 1):.10g}d" if hours >= 72 else f"{round(seconds / 3600)}h"
    return "".join(f"{number}{unit}" for number, unit in ((hours, "h"), (minutes, "m")) if number)


def _read_seconds(value: Any) -> float:
    text = str(value)
    if not 0 < len(text) <= _LONGEST_TEXT or _TIME_PART.sub("", text):
        return _read_number(text)
    return sum(float(number) * _SECONDS[unit] for number, unit in _TIME_PART.findall(text))


def _read_count(value: Any) -> int | None:
    text = str(value)
    count = _read_number(text[:-1]) * _MULTIPLES[text[-1]] if text[-1:] in _MULTIPLES else _read_number(text)
    is_allowed = 1 <= count <= _MOST_COUNT and math.isclose(count, round(count), rel_tol=1e-12)
    return round(count) if is_allowed else None


def _read_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


ABOVE_ZERO = Limit(lambda value: value > 0, "above 0")

Integer = Annotated[int, Limit(lambda value: value < 2**63, "below 2^63")]
NonNegativeInt = Annotated[Integer, at_least(0)]
PositiveInt = Annotated[Integer, at_least(1)]
Float = Annotated[float, Limit(lambda value: not math.isinf(value), "finite")]
NonNegativeFloat = Annotated[Float, at_least(0)]
PositiveFloat = Annotated[Float, ABOVE_ZERO]
Fraction = Annotated[float, Limit(lambda value: 0 <= value < 1, "at least 0 and below 1")]

if TYPE_CHECKING:
    Seconds = float
    Count = int
else:  # Hydra must let the text through. `check` then replaces it with its number.
    Seconds = Annotated[Any, Limit(math.isfinite, "a time, like 90s, 10m, 1h30m or 2d", _read_seconds)]
    Count = Annotated[Any, Limit(bool, "a whole number from 1 to 1000T, like 500k, 20M or 1.5B", _read_count)]
