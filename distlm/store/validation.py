"""Check settings and stored JSON against their type annotations, with pydantic, and word a fault in one line.

Pydantic is imported when the first value is checked, because `distlm --help` imports the annotations.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from distlm.errors import DamagedError, UserError
from distlm.forks import shared_state

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_TYPE_RULES = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "text",
    "list": "a list",
    "dict": "an object",
    "dataclass": "an object",
}
"""The name of pydantic's error for a wrong type starts with one of these keys."""
_UNKNOWN = "unexpected_keyword_argument", "extra_forbidden"


@dataclass(frozen=True)
class Limit:
    """A limit restricts a type, in `Annotated`. `rule` completes the message "it must be ..."."""

    holds: Callable[[Any], object]
    rule: str
    read: Callable[[Any], Any] = lambda value: value
    """This converts the value first."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import AfterValidator

        return AfterValidator(self._apply).__get_pydantic_core_schema__(source, handler)

    def _apply(self, given: Any) -> Any:
        if not self.holds(value := self.read(given)):
            raise ValueError(self.rule)
        return value


class UnknownKey(UserError):
    def __init__(self, key: str) -> None:
        super().__init__(f"unknown setting {key}")
        self.full_key = key  # OmegaConf's errors have it under this name.


class _Fault(NamedTuple):
    kind: str
    key: str
    value: Any
    rule: str


def validated(value: Any, annotation: Any, key: str = "") -> Any:
    """Return a copy of something that the user gave, with any units converted, unless it is not allowed."""
    try:
        return _validator(annotation).validate_python([value])[0]
    except ValueError as error:
        fault = _first_fault(error, key)
        if fault.kind in _UNKNOWN:
            raise UnknownKey(fault.key) from error
        shown = "null" if fault.value is None else fault.value
        raise UserError(f"{fault.key}={shown} is not allowed: it must be {fault.rule}") from error


def check_shape(value: Any, shape: Any, file: object, key: str = "") -> None:
    """Refuse `value`, which `file` has under the dotted `key`, unless it is exactly of the type `shape`.

    Further keys are refused in a dataclass and in a closed TypedDict, as they would reach a constructor.
    """
    # Only in JSON does a strict check take an object for a dataclass. A path may hold lone surrogates.
    content = json.dumps([value], ensure_ascii=False, default=str).encode(errors="replace")
    try:
        _validator(shape).validate_json(content, strict=True)
    except ValueError as error:
        fault = _first_fault(error, key and f"{key}.")
        if fault.kind in _UNKNOWN:
            cure = "upgrade distlm, or restore the file"
            raise UserError(
                f"{file} has {fault.key!r}, which is more than this distlm can read; {cure}"
            ) from error
        what = f"{fault.key or 'it'} is not {fault.rule}"
        if fault.kind == "missing":
            what = f"it lacks {fault.key}"
        raise DamagedError(f"{file} is damaged: {what}; restore it, or make it again") from error


@cache
def _validator(annotation: Any) -> "TypeAdapter[Any]":
    """Return a validator of a list of such values, as pydantic takes no options for a bare class."""
    with shared_state:
        from pydantic import ConfigDict, TypeAdapter

        extra: Any = "forbid" if is_dataclass(annotation) else "ignore"
        return TypeAdapter(list[annotation], config=ConfigDict(extra=extra, revalidate_instances="always"))


def _first_fault(error: Any, prefix: str) -> _Fault:
    """Describe the first entry of a `pydantic.ValidationError`, which is a kind of `ValueError`."""
    found = error.errors()[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in found["loc"][1:])
    match found:
        case {"type": "value_error", "ctx": {"error": broken}}:
            rule = str(broken)
        case {"ctx": {"pattern": choices}}:
            rule = choices.strip("^()$").replace("|", " or ")
        case _:
            rule = _TYPE_RULES.get(found["type"].partition("_")[0], "valid")
    key = (prefix + path.removeprefix(".")).removesuffix(".")
    return _Fault(found["type"], key, found["input"], rule)
