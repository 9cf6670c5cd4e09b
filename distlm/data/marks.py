"""Drop the `<s>` and `</s>` that other toolkits put around a record, because distlm adds its own."""

import pyarrow as pa
import pyarrow.compute as pc

_AROUND = r"^\s*<s>\s*|\s*</s>\s*$"


def _is_marked(records: pa.Array) -> pa.Array:
    """Say which records end with an end mark, or have a start mark alone, as some toolkits write them."""
    trimmed = pc.ascii_trim_whitespace(records)
    if (is_started := pc.starts_with(trimmed, "<s>")).true_count:
        is_started = pc.and_not(is_started, pc.match_substring(trimmed, "</s>"))
    return pc.or_(is_started, pc.ends_with(trimmed, "</s>"))


def drop_marks(records: pa.Array) -> tuple[pa.Array, int]:
    """Return the records without their marks, and the number of records that had any."""
    marked = _is_marked(records)
    if count := marked.true_count:
        records = pc.if_else(marked, pc.replace_substring_regex(records, _AROUND, ""), records)
    return records, count


def without_marks(records: pa.Array) -> pa.Array:
    return drop_marks(records)[0]
