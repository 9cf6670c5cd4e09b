"""This declares dataclass fields with limits on their values, and checks settings against those limits."""

import math
from collections.abc import Callable
from dataclasses import field, fields, is_dataclass
from typing import Any

from distlm.config.units import count_in, seconds_in
from distlm.errors import UserError

MOST_INTEGER = 2**63 - 1


def limited(default: Any, holds: Callable[[Any], bool], rule: str, choices: tuple[str, ...] = ()) -> Any:
    """Declare a setting for which `holds` must be true. `rule` completes the message "it must be ..."."""
    metadata = {"holds": holds, "rule": rule, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def at_least(least: int, default: Any) -> Any:
    return limited(default, lambda value: value >= least, f"at least {least}")


def positive(default: Any) -> Any:
    return limited(default, lambda value: value > 0, "above 0")


def at_most(most: float, limits: Any) -> Any:
    """Add an upper limit to a setting that one of the functions above has declared."""
    holds, rule = limits.metadata["holds"], f"{limits.metadata['rule']}, and at most {most:g}"
    return limited(limits.default, lambda value: holds(value) and value <= most, rule)


def fraction(default: float) -> Any:
    return limited(default, lambda value: 0 <= value < 1, "at least 0 and below 1")


def time(limits: Any) -> Any:
    """Let a setting that one of the functions above has declared be written with units of time."""
    return field(default=limits.default, metadata={**limits.metadata, "read": seconds_in})


def count(limits: Any) -> Any:
    return field(default=limits.default, metadata={**limits.metadata, "read": count_in})


def one_of(*choices: str) -> Any:
    return limited(choices[0], choices.__contains__, " or ".join(choices), choices)


def list_of(holds: Callable[[Any], Any], rule: str) -> Any:
    def all_hold(values: list[Any]) -> bool:
        return all(not isinstance(each, list | dict) and holds(each) for each in values)

    return limited([], all_hold, f"a list of {rule}")


def some_of(choices: tuple[str, ...], *default: str) -> Any:
    return limited(list(default), set(choices).issuperset, f"a list of {', '.join(choices)}", choices)


def check(config: Any, prefix: str = "", combinations: bool = True) -> None:
    """Convert any units, and refuse a value outside its limits or a combination that makes no sense."""
    for setting in fields(config):
        key, value = prefix + setting.name, getattr(config, setting.name)
        if is_dataclass(value):
            check(value, f"{key}.", combinations)
        elif value is not None and "holds" in setting.metadata:
            if read := setting.metadata.get("read"):
                setattr(config, setting.name, value := read(key, value))
            infinite = isinstance(value, float) and math.isinf(value)
            if infinite or not setting.metadata["holds"](value):
                rule = "finite, and " * infinite + setting.metadata["rule"]
                raise UserError(f"{key}={value} is not allowed: it must be {rule}")
            numbers = value if isinstance(value, list) else [value]
            if any(isinstance(each, int) and each > MOST_INTEGER for each in numbers):
                raise UserError(f"{key}={value} is not allowed: it must be below 2^63")
        elif "read" in setting.metadata and setting.type is Any:  # Hydra refuses null for the other types.
            raise UserError(f"{key}=null is not allowed: it must be {setting.metadata['rule']}")
    if combinations and hasattr(config, "check"):
        config.check()
