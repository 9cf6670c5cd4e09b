"""Check a value that was read from JSON against a type annotation."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from inspect import signature
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, NotRequired, Union, get_args, get_origin, get_type_hints

from distlm.errors import DamagedError, UserError

_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Limit(NamedTuple):
    """A limit restricts a type, in `Annotated`. `rule` completes the message "it is not ..."."""

    holds: Callable[[Any], object]
    rule: str


def check_shape(value: Any, shape: Any, file: object, key: str = "") -> None:
    """Refuse `value`, which `file` has under the dotted `key`, unless it is of the type `shape`.

    A class stands for an object. A TypedDict allows further keys. A dataclass or a named tuple does not,
    because the object will be passed to its constructor.
    """

    def require(holds: object, fault: str) -> None:
        if not holds:
            raise DamagedError(f"{file} is damaged: {key or 'it'} {fault}; restore it, or make it again")

    origin, parts = get_origin(shape) or shape, get_args(shape)
    if origin in (Annotated, NotRequired):
        check_shape(value, parts[0], file, key)
        for limit in parts[1:]:
            require(limit.holds(value), f"is not {limit.rule}")
    elif origin in (Union, UnionType):
        (other,) = set(parts) - {NoneType}
        if value is not None:
            check_shape(value, other, file, key)
    elif origin is not Any:
        wanted = origin if origin in _NAMES else dict
        require(type(value) is wanted or (type(value), wanted) == (int, float), f"is not {_NAMES[wanted]}")
        prefix = f"{key}." * bool(key)
        if origin is list:
            for at, each in enumerate(value):
                check_shape(each, parts[0], file, f"{key}[{at}]")
        elif origin is dict:
            for name, each in value.items():
                check_shape(name, parts[0], file, f"a key of {key}")
                check_shape(each, parts[1], file, prefix + name)
        elif wanted is dict:
            members, required, is_closed = _members(shape)
            for name in required:
                require(name in value, f"lacks {name}")
            for name, each in value.items():
                if name in members:
                    check_shape(each, members[name], file, prefix + name)
                elif is_closed:
                    raise UserError(
                        f"{file} has {prefix + name!r}, which is more than this distlm can read; "
                        "upgrade distlm, or restore the file"
                    )


@cache
def _members(shape: Any) -> tuple[dict[str, Any], list[str], bool]:
    """Return a class's types by name, the names that it requires, and whether it refuses others."""
    members = get_type_hints(shape, include_extras=True)
    if is_dataclass(shape) or issubclass(shape, tuple):
        arguments = signature(shape).parameters.values()
        return members, [each.name for each in arguments if each.default is each.empty], True
    return members, sorted(shape.__required_keys__), False
