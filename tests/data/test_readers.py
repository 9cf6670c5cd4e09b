import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
import tracemalloc
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.config.schema import ReadingConfig
from distlm.data.readers import read_records, spans
from distlm.data.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.store.folder import Folder

LINES = ["één", "007", 'two\u2028halves\x0cand, "more"; too', "NA", "1.50", "last"]
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def as_text(records):
    return "".join(f"{record}\n" for record in records).encode()


def as_jsonl(records):
    rows = ({"id": [at, str(at), {}][at % 3], "text": record} for at, record in enumerate(records))
    return as_text(json.dumps(row, ensure_ascii=False) for row in rows)


def as_csv(records, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [("id", "text"), *enumerate(records)]
    )
    return text.getvalue().encode()


def as_parquet(records, **options):
    sink = io.BytesIO()
    pq.write_table(pa.table({"meta": [{"text": 1, "b": 2}] * len(records), "text": records}), sink, **options)
    return sink.getvalue()


WRITERS = {"txt": as_text, "jsonl": as_jsonl, "csv": as_csv, "tsv": lambda records: as_csv(records, "\t")}
ALL_WRITERS = WRITERS | {"parquet": lambda records: as_parquet(records, row_group_size=3)}


@pytest.fixture
def read(tmp_path):
    """A file's records that are not blank. `read.skipped` has the count and the first line of the rest."""

    def read(name, content, span_bytes=2**30, **settings):
        (tmp_path / name).write_bytes(content)
        config = ReadingConfig(**settings)
        cut = Span.of(Folder(tmp_path / name).entry(), config).cut(span_bytes, config)
        readings = [Reading(span, config) for span in cut]
        records = [
            each for reading in readings for batch in read_records(reading) for each in batch.to_pylist()
        ]
        read.skipped, read.spans = readings[0].skipped and readings[0].skipped[:2], len(cut)
        return [record.strip(" ") for record in records if record.strip()]

    return read


@pytest.mark.parametrize("suffix", WRITERS)
def test_ways_of_saving_give_the_same_records(read, suffix):
    clean = WRITERS[suffix](LINES)
    endings = [clean.replace(b"\n", end) for end in (b"\r\n", b"\r", b"\n\n", b"\r\r\n", b"  \n")]
    for content in (clean, b"\xef\xbb\xbf" + clean, clean[:-1], b"\n \n" + clean, *endings):
        assert read(f"a = é.{suffix.upper()}", content) == LINES, content
    assert read(f"wide.{suffix}", clean.decode().encode("utf-16"), encoding="utf-16") == LINES
    assert read(f"old.{suffix}", WRITERS[suffix](["é€"]).decode().encode("cp1252"), encoding="cp1252") == [
        "é€"
    ]
    assert read(f"empty.{suffix}", b"") == []


@pytest.mark.parametrize("suffix", ALL_WRITERS)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_files(read, suffix, compression):
    clean = ALL_WRITERS[suffix](LINES)
    packed = COMPRESSORS[compression](clean[:20]) + COMPRESSORS[compression](clean[20:])
    assert read(f"text.{suffix}.{compression.upper()}", packed) == LINES
    with pytest.raises(UserError, match=rf"cut.{suffix}.{compression}, (line|row) \d+: .*cut short"):
        read(f"cut.{suffix}.{compression}", packed[:-9])
    if suffix == "parquet":
        assert read(f"pages.parquet.{compression}", clean) == LINES
    else:
        with pytest.raises(UserError, match="misnamed"):
            read(f"plain.{suffix}.{compression}", clean)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_spans_share_out_every_record_once(read, seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(spans, "BATCH_BYTES", draw.randint(1, 50))
    records = ["".join(draw.choices("aé我", k=draw.randint(1, 30))) for _ in range(40)]
    for suffix in ("txt", "jsonl", "parquet"):
        content = ALL_WRITERS[suffix](records)
        if suffix != "parquet":
            content = b"".join(line + draw.choice([b"\n", b"\r\n"]) for line in content.splitlines())
        span_bytes = draw.randint(5, 200) * (16 if suffix == "parquet" else 1)  # Each reads the footer.
        assert read(f"text.{suffix}", content[: -1 if suffix != "parquet" else None], span_bytes) == records
        assert read.spans > 1


@pytest.mark.parametrize("span_bytes", [1000, 2**30])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("suffix", "line", "cause"),
    [
        ("txt", b"caf\xe9", "encoding="),
        ("txt", b"a\0b", "NUL"),
        ("jsonl", b'{"text": "cut', "not valid JSON"),
        ("jsonl", b'["text"]', "not a JSON object"),
        ("jsonl", b'{"text": ["a b", "c d"]}', "a list"),
        ("jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        # From Python 3.14 the parser has the stack to reach the line's end.
        ("jsonl", b"[" * 5000, "too deep" if sys.version_info < (3, 14) else "Expecting value"),
        ("csv", b"1,a,b", "3 cells"),
        ("csv", b"1,caf\xe9", "encoding="),
        ("tsv", b'1\t"Hi," he said', "quoting=false"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_line_or_skipped(read, suffix, line, cause, end, span_bytes):
    lines = WRITERS[suffix](["plain words"] * 1000).splitlines()
    content = end.join([*lines[:900], line, *lines[900:]])
    with pytest.raises(UserError, match=rf"text.{suffix}, line 901: .*{cause}.*skip_bad=true"):
        read(f"text.{suffix}", content, span_bytes)
    assert read(f"text.{suffix}", content, skip_bad=True) == ["plain words"] * 1000
    assert read.skipped == (1, 901)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf16_is_not_misread_or_skipped(read, suffix, encoding):
    with pytest.raises(UserError, match=r"line 1: .*utf-16"):
        read(f"text.{suffix}", WRITERS[suffix](LINES).decode().encode(encoding), skip_bad=True)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tsv", "parquet"])
def test_fields_nulls_and_line_breaks(read, suffix):
    content = ALL_WRITERS[suffix](["one\n\ntwo\u2028too", None, "three"])
    assert read(f"text.{suffix}", content) == ["one\n\ntwo\u2028too", "three"]
    assert read(f"text.{suffix}", content, split_lines=True) == ["one", "two\u2028too", "three"]
    assert read("unnamed", content, format=suffix) == ["one\n\ntwo\u2028too", "three"]
    with pytest.raises(UserError, match=r"no field 'body'.*'(id|meta.b)', 'text'"):
        read(f"text.{suffix}", content, text_field="body", skip_bad=True)


def test_json_numbers_stay_as_written_and_a_row_may_lack_the_field(read):
    content = b'{"id": 1}\n{"text": 1.50}\n{"text": 12345678901234567890}\n{"text": NaN}\n{"text": "a\tb"}\n'
    assert read("text.json", content) == ["1.50", "12345678901234567890", "a\tb"]
    assert read.skipped == (1, 1)


@pytest.mark.parametrize(
    "content",
    [
        b'id;text\n1;a, b\n;\n2;"c"\n',
        b"sep=;\nid;text;\n1;a, b;\n2;c\n",
        b'"id", "text"\n1, "a, b",,\n2, c\n',
        b'id,text\n\xe9,"a, b"\n2,c\n',
    ],
)
def test_csv_as_spreadsheets_save_it(read, content):
    assert read("text.csv", content) == ["a, b", "c"]


@pytest.mark.parametrize("compression", ["xz", "bz2"])
def test_no_later_stream_is_lost(read, compression):
    packed = COMPRESSORS[compression](as_text(LINES))
    assert read(f"text.{compression}", packed + bytes(4) + packed + bytes(2**17)) == LINES * 2
    with pytest.raises(UserError, match="cannot read on"):
        read(f"text.{compression}", packed + packed[:5] + b"?" + packed[6:] + packed)


def test_a_stray_quote_does_not_swallow_rows(read):
    with pytest.raises(UserError, match="line 3: a row that runs to line 5"):
        read("text.csv", b'id,text\n1,a\n2,"b\n3,c\n4,d\n', skip_bad=True)
    content = b'id\ttext\n1\t"a\n2\tb\n3\t5 feet 2"\n'
    with pytest.raises(UserError, match=r"line 2: .*several rows.*quoting=false.*format=csv"):
        read("text.tsv", content, skip_bad=True)
    assert [len(read("text.tsv", content, **cure)) for cure in ({"quoting": False}, {"format": "csv"})] == [
        3,
        1,
    ]


def test_what_is_not_text_in_this_encoding_is_refused(read):
    with pytest.raises(UserError, match="binary"):
        read("picture", b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(5000), skip_bad=True)
    for written, read_as in {"utf-8": "cp1252", "utf-16-be": "utf-16-le"}.items():
        with pytest.raises(UserError, match="byte-order mark"):
            read("text", "\ufeffcafé".encode(written), encoding=read_as)


def test_a_shard_number_hides_no_suffix(read):
    assert read("rows.jsonl.1", as_jsonl(LINES)) == LINES
    assert read("rows.jsonl-00001-of-00008.gz", gzip.compress(as_jsonl(LINES))) == LINES


def test_a_parquet_checksum_is_checked(read):
    content = as_parquet(["a" * 99], write_page_checksum=True, compression="none", write_statistics=False)
    with pytest.raises(UserError, match="checksum"):
        read("text.parquet", content.replace(b"aaaa", b"abba", 1))


def test_tsv_without_quoting(read):
    assert read("text.tsv", b'text\n"Hi," he said\n"open\n', quoting=False) == ['"Hi," he said', '"open']


def test_parquet_columns_of_other_types(read):
    for cells in (pa.array([b"7", None]), pa.array([7, None]), pa.array(["7", None]).dictionary_encode()):
        assert read("text.parquet", as_parquet(cells)) == ["7"]
    assert read("text.parquet", as_parquet([None])) == []
    with pytest.raises(UserError, match="list"):
        read("text.parquet", as_parquet([["a b", "c d"]]))
    with pytest.raises(UserError, match="row 3: not valid UTF-8"):
        read("text.parquet", as_parquet([b"a", None, b"\xe9"], row_group_size=2))
    with pytest.raises(UserError, match="cut short"):
        read("text.parquet", as_parquet(LINES)[:-9])


@pytest.mark.parametrize("suffix", ALL_WRITERS)
def test_a_record_past_the_limit(read, suffix, monkeypatch, request):
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit()))
    monkeypatch.setattr(spans, "MAX_RECORD_CHARACTERS", 50)
    content = ALL_WRITERS[suffix](["a", "b" * 120, "c"])
    with pytest.raises(UserError, match=r"(line|row) [23]: longer than the limit"):
        read(f"text.{suffix}", content)
    assert read(f"text.{suffix}", content, skip_bad=True) == ["a", "c"]


def test_a_line_may_reach_the_limit_and_is_not_read_far_past_it(read, monkeypatch):
    monkeypatch.setattr(spans, "MAX_RECORD_CHARACTERS", 5)
    assert read("text.txt", b"a\r\n12345\r\n12345") == ["a", "12345", "12345"]
    with pytest.raises(UserError, match="line 2: longer than the limit"):
        read("text.txt", b"12345\n123456\n")
    endless = gzip.compress(b"a" * 2**20) * 100
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="line 1: longer than the limit"):
            read("text.gz", endless)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
