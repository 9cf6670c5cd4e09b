"""One way of naming a column or a nested field serves every kind of table."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.config.schema import ReadingConfig
from distlm.data.readers import jsonl, read_records
from distlm.data.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.store.folder import Folder

from support import distlm

TEXTS = ["w1 w2 w3", "w2, w1", "007"]
ROWS = [
    {
        "n": at,
        "Body": text,
        "a.b": text,
        "pair": {"de": "x", "en": text},
        "turns": [{"say": "x"}, {"say": text}],
    }
    for at, text in enumerate(TEXTS)
]


def columnar(new_writer):
    def write(rows):
        table, sink = pa.Table.from_pylist(rows), io.BytesIO()
        with new_writer(sink, table.schema) as writer:
            writer.write_table(table, 2)
        return sink.getvalue()

    return write


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


NESTING = {
    "a.jsonl": as_lines,
    "part-00000": as_lines,
    "a.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "a.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
    "a.parquet": columnar(pq.ParquetWriter),
    "a.arrow": columnar(pa.ipc.new_stream),
    "a.arrow.gz": lambda rows: gzip.compress(columnar(pa.ipc.new_stream)(rows)),
    "a.feather": columnar(pa.ipc.new_file),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, span_bytes=2**30, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        config = ReadingConfig(**settings)
        spans = Span.of(Folder(tmp_path / name).entry(), config).cut(span_bytes, config)
        readings = [Reading(span, config) for span in spans]
        batches = [batch for reading in readings for batch in read_records(reading)]
        read.warning = " ".join(readings[0].warnings())
        return [record for batch in batches for record in batch.to_pylist() if record]

    return read


@pytest.mark.parametrize("name", NESTING)
def test_a_field_is_named_exactly_in_another_case_or_by_its_path(read, name):
    content = NESTING[name](ROWS)
    for field in ("Body", "body", "a.b", "pair.en", "PAIR.En", "turns.2.say"):
        assert read(name, content, text_field=field) == read(name, content, 50, text_field=field) == TEXTS
    for field in ("title", "pair.fr", "turns.0.say"):
        with pytest.raises(UserError, match=r"no field .*'pair\.en', 'turns\.1\.say'"):
            read(name, content, text_field=field)
    with pytest.raises(UserError, match=r"not text; .* such as pair\.de"):
        read(name, content, text_field="pair")


@pytest.mark.parametrize("name", NESTING)
def test_nulls_and_short_lists_on_a_path_give_no_record(read, name):
    rows = [
        {"a": {"b": ["x", "y"]}},
        {"a": None},
        {"a": {"b": None}},
        {"a": {"b": ["x"]}},
        {"a": {"b": ["x", "z"]}},
    ]
    assert read(name, NESTING[name](rows), text_field="a.b.2") == ["y", "z"]


def test_the_exact_name_wins_and_two_other_cases_are_no_match(read):
    assert read("a.csv", "Text,text\na,b\n") == ["b"]
    with pytest.raises(UserError, match="'Text', 'TEXT'"):
        read("a.csv", "Text,TEXT\na,b\n")


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ('ID,Text\n1,"a, b c"\n2,d\n', "text"),
        ('Reviews of May\n\nid,text\n1,"a, b c"\n2,d\n', "text"),
        ("Reviews;;\n;;\nid;TEXT;stars\n1;a, b c;5\n2;d;4\n", "text"),
        ('1,"a, b c"\n2,d\n', "2"),
        ('2,"a, b c"\n1,d\n', "2"),
        ("1;a, b c\n2;d\n", "2"),
        ("a, b c|1\nd|2\n", "1"),
        (',0,1\n0,x,"a, b c"\n1,x,d\n', "1"),
        ('id,2020\n1,"a, b c"\n2,d\n', "2020"),
    ],
)
def test_headers_titles_and_column_numbers(read, content, field):
    assert read("a.csv", content, text_field=field) == ["a, b c", "d"]
    assert not read.warning


def test_a_doubtful_header_is_never_passed_over(read):
    for content, name in {"id\tsaid\n1\ta b\n": "said", "who\tSentence\nan owl\ta b\n": "Sentence"}.items():
        with pytest.raises(UserError, match=f"line 1: .*a header.*set text_field='{name}'"):
            read("a.tsv", content, text_field="2")
    assert read("a.tsv", "ham\tOk\nspam\twin a prize\n", text_field="2") == ["Ok", "win a prize"]
    with pytest.raises(UserError, match=r"line 1: .*'body'; if line 3 is the header"):
        read("a.csv", "id,body\n1,a\n2,text\n3,b\n")
    with pytest.raises(UserError, match="text_field=2"):
        read("a.tsv", "1\ta b\n")
    with pytest.raises(UserError, match="set format=csv"):
        read("a.tsv", "id;text\n1;a b\n")
    with pytest.raises(UserError, match="no column 3 in this row of 2"):
        read("a.tsv", "1\ta b\n", text_field="3")


def test_json_arrays_and_other_documents(read, monkeypatch):
    assert read("a.json", '\ufeff [\r\n"a b",\r\n{"text":\r\n 1.50}\r\n]\r\n') == ["a b", "1.50"]
    assert read("a.json", "[]") == []
    for content, cause in {
        '[\n{"text": "a"},\n{"text": "b': "line 3: not a valid JSON array",
        '[\n{"text": "a"}\n{"text": "b"}]': "line 3: not a valid JSON array",
        '[\n{"text": "a"}\n]\n[]': "line 4: .*Extra data",
        '{\n "rows": [{"text": "a"}]\n}': "one JSON document",
    }.items():
        with pytest.raises(UserError, match=cause):
            read("a.json", content, skip_bad=True)
    monkeypatch.setattr(jsonl, "MAX_ARRAY_BYTES", 10)
    for name in ("a.json", "a.jsonl"):
        with pytest.raises(UserError, match="jq -c"):
            read(name, '[{"text": "a b c"}]', skip_bad=True)


@pytest.mark.parametrize("name", ["a.arrow", "a.feather"])
def test_a_damaged_arrow_file_is_refused(read, name):
    for content in (NESTING[name](ROWS)[:-40], b"", b"plain text, misnamed"):
        with pytest.raises(UserError, match="cut short, or misnamed"):
            read(name, content, text_field="body")


def test_text_that_only_resembles_json_stays_text(read):
    for lines in (["{laughs} well", "{sighs}"], ['{"a": 1}', "is an object"], ['{"a": 1} is an object']):
        assert read("notes", "\n".join(lines)) == lines
    assert read("notes", '{"text": "a"}', format="text") == ['{"text": "a"}']


def test_kaldi_text_loses_its_ids(read):
    assert read("text", "u1 a  b\n\nu2\nu3\tc\nu4\xa0d\n", format="kaldi") == ["a  b", "c", "d"]


@pytest.mark.parametrize("name", [*NESTING, "a.tsv", "text"])
def test_score_keeps_the_columns_of_every_table(models, tmp_path, name):
    content, setting, rows = {
        "a.tsv": (b"7\tw1 w2 w3\n", "text_field=2", [{"1": "7", "2": TEXTS[0]}]),
        "text": (b"u7 w1 w2 w3\n", "format=kaldi", [{"id": "u7", "text": TEXTS[0]}]),
    }.get(name) or (NESTING[name](ROWS), "text_field=pair.en", ROWS)
    (tmp_path / name).write_bytes(content)
    distlm("score", models["ngram"], tmp_path / name, setting, "--out", tmp_path / "out").ok()
    (file,) = (tmp_path / "out").glob("[!.]*")
    if file.suffix == ".parquet":
        written = pq.read_table(file).to_pylist()
    else:
        written = [json.loads(line) for line in pa.input_stream(file).read().splitlines()]
    assert [{key: row[key] for key in rows[0]} for row in written] == rows
    assert written[0]["tokens"] == 4
