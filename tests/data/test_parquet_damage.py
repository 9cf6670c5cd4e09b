"""A damaged Parquet footer never aborts the process, and never loses rows silently."""

import io
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.config.schema import ReadingConfig
from distlm.data.readers import read_rows
from distlm.data.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.store.folder import Folder


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 10_000])
def test_a_damaged_footer_gives_every_row_or_a_users_error(tmp_path, width):
    table = pa.table({"text": ["a b", "c", "d"], "other": [letter * width for letter in "xyz"]})
    pq.write_table(
        table, sink := io.BytesIO(), row_group_size=2, write_statistics=["text"], store_schema=False
    )
    content, config, path = sink.getvalue(), ReadingConfig(), tmp_path / "a.parquet"
    for at in range(len(content) - 8 - int.from_bytes(content[-8:-4], "little"), len(content) - 8):
        for byte in (b"\0", b"\1"):
            path.write_bytes(content[:at] + byte + content[at + 1 :])
            with suppress(UserError):
                reading = Reading(Span.of(Folder(path).entry(), config), config)
                assert sum(len(rows.texts) for rows in read_rows(reading)) == 3
