"""Drop the `<s>` and `</s>` that other toolkits put around a record, because distlm adds its own."""

import pyarrow as pa
import pyarrow.compute as pc

_AROUND = r"^\s*<s>\s*|\s*</s>\s*$"


def is_marked(records: pa.Array) -> pa.Array:
    """Say which records end with an end mark. Some toolkits write no start mark."""
    return pc.ends_with(pc.ascii_rtrim_whitespace(records), "</s>")


def without_marks(records: pa.Array) -> pa.Array:
    if not (marked := is_marked(records)).true_count:
        return records
    return pc.if_else(marked, pc.replace_substring_regex(records, _AROUND, ""), records)
