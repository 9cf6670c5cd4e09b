"""Format scores as `distlm score` writes them: alone, or beside the columns of their rows."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distlm.data.readers.compression import compressor_for
from distlm.data.readers.spans import Rows, Span
from distlm.scoring.scorer import Scores

_GROUP_BYTES = 2**24
_VIEWED = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_as_json = json.JSONEncoder(ensure_ascii=False).encode

Write = Callable[[Rows, Scores, np.ndarray], None]
"""A writer takes rows, their scores, and the indices of the rows to write."""


@dataclass(frozen=True)
class Columns:
    """These are the columns that scoring adds."""

    prefix: str = ""
    approximate: bool = False
    ranked: str = "perplexity"
    """Records are chosen by this, which is "difference" if there are two models."""

    @property
    def _measures(self) -> list[str]:
        both = ["log10_prob", "perplexity", "tokens", "oov", "bits_per_byte", self.ranked]
        return list(dict.fromkeys(both))

    @property
    def names(self) -> list[str]:
        return [self.prefix + name for name in (*self._measures, *["approximate"] * self.approximate)]

    def table(self, scores: Scores) -> pa.Table:
        # Under `from_pandas`, NaN becomes null.
        columns = [pa.array(getattr(scores, name), from_pandas=True) for name in self._measures]
        return pa.table([*columns, *[np.ones(len(scores.tokens), bool)] * self.approximate], self.names)

    def members(self, scores: Scores) -> list[str]:
        """Format each record's scores as JSON members, several times as fast as `json.dumps` would."""
        values = [*["%s"] * len(self._measures), *["true"] * self.approximate]
        keys = (json.dumps(name).replace("%", "%%") for name in self.names)
        form = ", ".join(f"{key}: {value}" for key, value in zip(keys, values, strict=True))
        columns = (
            json.dumps(each.to_pylist())[1:-1].split(", ")
            for each in self.table(scores).columns[: len(self._measures)]
        )
        return [form % row for row in zip(*columns, strict=True)] if len(scores.tokens) else []


def writable_rows(rows: Rows, span: Span) -> np.ndarray:
    """Return a mask of the rows that can be written, which is all but the skipped bad ones."""
    if isinstance(rows.sources, list):
        return np.array([source is not None for source in rows.sources], bool)
    return np.full(len(rows.texts), not span.is_columnar or rows.sources is not None)


@contextmanager
def json_lines(file: IO[bytes], columns: Columns, name: str, text_field: str) -> Iterator[Write]:
    """Yield a writer of JSON Lines. It extends a JSON row's own text, so that no number changes."""
    compress, key = compressor_for(name), _as_json(text_field)

    def write(rows: Rows, scores: Scores, kept: np.ndarray) -> None:
        if rows.sources:
            starts = [_unclosed_object(rows.sources[at]) for at in kept.tolist()]
        else:
            texts = rows.texts.to_pylist()
            starts = [f"{{{key}: {_as_json(texts[at])}, " for at in kept.tolist()]
        members = columns.members(Scores(*(column[kept] for column in scores)))
        lines = (f"{start}{rest}}}\n" for start, rest in zip(starts, members, strict=True))
        file.write(compress("".join(lines).encode()))

    file.write(compress(b""))
    yield write


def _unclosed_object(source: str | dict[str, Any]) -> str:
    """Return a JSON object without its closing brace, ready for another member."""
    text = source if isinstance(source, str) else _as_json(source)
    start = text.strip()[:-1].rstrip()
    return start if start == "{" else f"{start}, "


@contextmanager
def parquet(file: IO[bytes], columns: Columns) -> Iterator[Write]:
    writer, group = None, list[pa.Table]()

    def flush() -> None:
        nonlocal writer
        writer = writer or pq.ParquetWriter(file, group[0].schema, compression="zstd")
        writer.write_table(pa.concat_tables(group))
        group.clear()

    def write(rows: Rows, scores: Scores, kept: np.ndarray) -> None:
        if rows.sources is None:
            return
        if sum(each.nbytes for each in group) >= _GROUP_BYTES:
            flush()
        table, added = pa.table(rows.sources), columns.table(scores)
        for name in added.column_names:
            table = table.append_column(name, added[name])
        group.append(table if len(kept) == len(table) else _take_rows(table, kept))

    try:
        yield write
        flush()
    finally:
        if writer:
            writer.close()


def _take_rows(table: pa.Table, rows: np.ndarray) -> pa.Table:
    """Take rows from a table, casting view types first because Arrow cannot take rows of those."""
    plain = pa.schema([each.with_type(_VIEWED.get(each.type, each.type)) for each in table.schema])
    return table.cast(plain).take(rows).cast(table.schema)
