"""Drop the `<s>` and `</s>` that other toolkits put around a record, because distlm adds its own."""

import pyarrow as pa
import pyarrow.compute as pc

_AROUND = r"^\s*<s>\s*|\s*</s>\s*$"


def is_marked(records: pa.Array) -> pa.Array:
    """Say which records end with an end mark, or have a start mark alone, as some toolkits write them."""
    trimmed = pc.ascii_trim_whitespace(records)
    if (is_started := pc.starts_with(trimmed, "<s>")).true_count:
        is_started = pc.and_not(is_started, pc.match_substring(trimmed, "</s>"))
    return pc.or_(is_started, pc.ends_with(trimmed, "</s>"))


def without_marks(records: pa.Array) -> pa.Array:
    if not (marked := is_marked(records)).true_count:
        return records
    return pc.if_else(marked, pc.replace_substring_regex(records, _AROUND, ""), records)
