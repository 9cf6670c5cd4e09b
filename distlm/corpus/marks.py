"""Drop the `<s>` and `</s>` that other toolkits put around a record, because distlm adds its own."""

import pyarrow as pa
import pyarrow.compute as pc

_AROUND = r"^\s*<s>\s*|\s*</s>\s*$"


def is_marked(records: pa.Array) -> pa.Array:
    trimmed = pc.ascii_trim_whitespace(records)
    return pc.or_(pc.starts_with(trimmed, "<s>"), pc.ends_with(trimmed, "</s>"))


def without_marks(records: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(records, _AROUND, "") if is_marked(records).true_count else records
