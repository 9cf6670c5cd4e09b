"""Find the column or the nested field that a setting such as `text_field` names, in any kind of table.

A name is matched exactly, or else in another letter case, or else as a path with dots, such as `pair.en`. A
number is a position, counted from 1, in a list or in a row of a file that has no header.
"""

from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MISSING: Any = object()
"""This is the value of a field that is not there, as distinct from one that is null."""

MOST_SHOWN = 50


def position(field: str) -> int | None:
    """Return the index, from 0, that a field stands for if it is a number."""
    return int(field) - 1 if field.isdecimal() and len(field) < 10 and int(field) else None


def name_among(names: Collection[str], field: str) -> str | None:
    """Return the name that is the field, or else the only one that differs from it just in letter case."""
    if field in names:
        return field
    found = {name for name in names if name.casefold() == field.casefold()}
    return found.pop() if len(found) == 1 else None


def column_of(names: Collection[str], field: str) -> str | None:
    """Return the name of the top-level column that is the field, or that holds it."""
    found = (name_among(names, head) for head, _ in _splits(field))
    return next((name for name in found if name is not None), None)


def value_of(node: Any, field: str) -> Any:
    """Return a field of a JSON value, of a row's cells or of an Arrow batch, or else `MISSING`."""
    for head, rest in _splits(field):
        if (child := _child(node, head)) is not MISSING:
            return child if rest is None else value_of(child, rest)
    return MISSING


def as_text(value: Any) -> str:
    """Return a field's value as valid text, which is empty if the field is null or missing."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None or value is MISSING else str(value).encode(errors="replace").decode()


def are_tokens(items: Collection[str]) -> bool:
    """Tell a list of tokens, which is one record, from a list of texts."""
    return 2 * sum(" " in item.strip() for item in items) <= max(len(items), 2)


def paths_in(node: Any, depth: int = 4) -> list[str]:
    """List the fields that a user could name in a JSON value or in an Arrow type."""
    if isinstance(node, pa.DataType):
        inner = [node.value_type] if is_list(node) else None
        node = {each.name: each.type for each in node} if pa.types.is_struct(node) else inner
    if not depth or not isinstance(node, dict | list):
        return []
    children = list(node.items())[:MOST_SHOWN] if isinstance(node, dict) else enumerate(node[:1], 1)
    return [
        path
        for name, child in children
        for path in [f"{name}.{rest}" for rest in paths_in(child, depth - 1)] or [str(name)]
    ]


def no_such_field(field: str, names: Collection[str], setting: str = "text_field") -> str:
    shown = ", ".join(repr(name[:40]) for name in list(names)[:MOST_SHOWN]) or "none"
    return f"there is no field {field!r}; set {setting} to one of those it has: {shown}"


def not_text(field: str, what: str, node: Any) -> str:
    """Explain a field that is a nested value or type. One item of a list is seldom all that is wanted."""
    first = "".join(paths_in(node)[:1])
    if first.partition(".")[0].isdecimal():
        cure = f"join its items, or give each a row, or take just the first with text_field={field}.{first}"
    else:
        cure = "set text_field to a text" + f", such as {field}.{first}" * bool(first)
    return f"{field!r} {what}, not text; {cure}"


def _splits(field: str) -> Iterator[tuple[str, str | None]]:
    """Yield each way to take a first name off a path, the longest first, because a name may hold dots."""
    yield field, None
    for at in reversed(range(len(field))):
        if field[at] == ".":
            yield field[:at], field[at + 1 :]


def _child(node: Any, name: str) -> Any:
    if isinstance(node, dict):
        return node.get(name_among(node, name), MISSING)
    at = position(name)
    if isinstance(node, list):
        return MISSING if at is None or at >= len(node) else node[at]
    if isinstance(node, pa.RecordBatch):
        return _child(dict(zip(node.schema.names, node.columns, strict=True)), name)
    if isinstance(node, pa.StructArray):
        return _child(dict(zip(node.type.names, node.flatten(), strict=True)), name)
    if isinstance(node, pa.Array) and is_list(node.type) and at is not None:
        lists = node.cast(pa.large_list(node.type.value_type))
        starts, is_long_enough = lists.offsets[:-1], pc.greater(pc.list_value_length(lists), at)
        return lists.values.take(pc.if_else(is_long_enough, pc.add(starts, at), None))
    return MISSING


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and not pa.types.is_map(kind)
