"""Records from files. A format is a module whose `read` gives a span's records as arrays of text."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from distlm.corpus.readers import delimited, jsonl, parquet, text
from distlm.corpus.readers.spans import Reading, Skipped, Span

_FORMATS: dict[str, Callable[[Reading], Iterator[pa.Array]]] = {
    "text": text.read,
    "jsonl": jsonl.read,
    "parquet": parquet.read,
    "csv": delimited.read,
    "tsv": delimited.read,
}


def read_records(reading: Reading) -> Iterator[pa.Array]:
    """About a mebibyte at a time. Some records may be blank; none is null."""
    for records in _FORMATS[reading.span.format](reading):
        if reading.config.split_lines and reading.span.format != "text":
            records = pc.split_pattern_regex(records, r"[\r\n]+").flatten()
        yield records


def describe_skipped(span: Span, skipped: Skipped) -> str:
    first = f"{span.place_of(skipped.number)}: {skipped.reason}"
    return f"skipped {skipped.records:,} bad record{'s' * (skipped.records > 1)}; the first is {first}"
