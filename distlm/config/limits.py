"""Dataclass fields that know their limits, and the check that holds settings to them."""

import math
from collections.abc import Callable
from dataclasses import field, fields, is_dataclass
from typing import Any

from distlm.errors import UserError


def limited(default: Any, holds: Callable[[Any], bool], rule: str) -> Any:
    return field(default=default, metadata={"holds": holds, "rule": rule})


def at_least(least: int, default: Any) -> Any:
    return limited(default, lambda value: value >= least, f"at least {least}")


def positive(default: Any) -> Any:
    return limited(default, lambda value: value > 0, "above 0")


def fraction(default: float) -> Any:
    return limited(default, lambda value: 0 <= value < 1, "at least 0 and below 1")


def one_of(*choices: str) -> Any:
    metadata = {"holds": choices.__contains__, "rule": " or ".join(choices), "choices": choices}
    return field(default=choices[0], metadata=metadata)


def list_of(holds: Callable[[Any], Any], rule: str) -> Any:
    metadata = {"holds": lambda values: all(map(holds, values)), "rule": f"a list of {rule}"}
    return field(default_factory=list, metadata=metadata)


def some_of(choices: tuple[str, ...], *default: str) -> Any:
    metadata = {
        "holds": set(choices).issuperset,
        "rule": f"a list of {', '.join(choices)}",
        "choices": choices,
    }
    return field(default_factory=lambda: list(default), metadata=metadata)


def check(config: Any, prefix: str = "") -> None:
    """Refuse a value outside its limits, or a combination that makes no sense."""
    for setting in fields(config):
        key, value = prefix + setting.name, getattr(config, setting.name)
        if is_dataclass(value):
            check(value, f"{key}.")
        elif value is not None and "holds" in setting.metadata:
            endless = isinstance(value, float) and math.isinf(value)
            if endless or not setting.metadata["holds"](value):
                rule = "finite, and " * endless + setting.metadata["rule"]
                raise UserError(f"{key}={value} is not allowed: it must be {rule}")
    if hasattr(config, "check"):
        config.check()
