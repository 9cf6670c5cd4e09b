"""Every command judges a file's form alike: it reads the form rightly, or refuses before it writes."""

import json
import os
import random
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.config.schema import ReadingConfig
from distlm.data.readers import read_records, read_rows
from distlm.data.readers.spans import Reading, Span
from distlm.errors import UserError
from distlm.store.folder import Folder

from support import distlm, ngram, records

WHOLE = ["vocab.min_count=1", "split.valid=0", "split.test=0"]
WORDS = ["a", "an", "the", "owl", "hen", "sat", "flew", "over", "under", "hedge", "slowly", "yesterday"]


def sentences(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 18))) for _ in range(count)]


def paragraphs(count, seed=0):
    return [". ".join(sentences(3 + at % 4, seed * 1000 + at)) + "." for at in range(count)]


def wrapped(texts, width=70):
    return "\n\n".join(textwrap.fill(text, width) for text in texts) + "\n"


def as_lines(lines):
    return "".join(f"{line}\n" for line in lines)


def led_by(start):
    return as_lines(start.format(at) + text for at, text in enumerate(SAID, 1))


SAID, TOLD = sentences(12), paragraphs(8)


@pytest.fixture(params=["file", "spans", "pipe"])
def read(request, tmp_path):
    """Return a text's records that are not blank, read from a file, from its spans or from a pipe."""

    def read(text, **settings):
        config, (source, sink) = ReadingConfig(**settings), os.pipe()
        with open(source):
            with open(sink, "w") as writer:
                writer.write(text)
            (tmp_path / "text").write_text(text)
            file = Folder(f"/dev/fd/{source}" if request.param == "pipe" else tmp_path / "text").entry()
            spans = Span.of(file, config).cut(len(text) // 3 if request.param == "spans" else 2**30, config)
            batches = [batch for span in spans for batch in read_records(Reading(span, config))]
        return [record for batch in batches for record in batch.to_pylist() if record]

    return read


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (as_lines(json.dumps({"text": text}) for text in SAID), SAID),
        (led_by("1089-134686-{:04} "), SAID),
        (led_by("{:06} "), SAID),
        (led_by("19_{:06} "), SAID),
        (led_by("sw02001-A_{:06}\t"), SAID),
        (led_by("clips/anna.{:04}.wav "), SAID),
        ("# a comment\n1\towl" + "\t_" * 8 + "\n2\tsat" + "\t_" * 8 + "\n", ["owl sat"]),
        (wrapped(TOLD), TOLD),
        (wrapped(TOLD, 40), TOLD),
    ],
    ids=range(9),
)
def test_a_certain_form_is_read_as_that(read, text, expected):
    assert read(text) == expected
    assert read(text, format="text") == [line for line in text.split("\n") if line]


@pytest.mark.parametrize(
    ("text", "cause", "cure"),
    [
        (led_by("utt{} "), "ids such as 'utt1'.*format=kaldi", {"format": "kaldi"}),
        (led_by("utt{:05} ") + "stray\n", "format=kaldi", {"format": "kaldi"}),
        (led_by("{}\t") + "stray\n", "a table", None),
        (led_by("{}\t"), "a table.*format=tsv text_field=NUMBER", {"format": "tsv", "text_field": "2"}),
        (led_by("LJ001-{:04}|"), "a table.*format=csv", {"format": "csv", "text_field": "2"}),
        ("id;text\n" + led_by("{};"), "a table.*format=csv", {"format": "csv"}),
        (
            as_lines(json.dumps({"body": text}) for text in SAID),
            "text_field .*'body'",
            {"text_field": "body"},
        ),
        (json.dumps([{"text": text} for text in SAID], indent=1), "suffix .json", None),
        (json.dumps({"rows": SAID}, indent=1), "one JSON document", None),
        ("<!DOCTYPE html>\n" + led_by("<p>"), "HTML", None),
        (as_lines(f"<p>{text}</p>" for text in SAID), "HTML", None),
        ('<doc id="1">\nAn owl.\n</doc>\n', "--json", None),
        (led_by("__label__{} "), "fastText", None),
        ("WARC/1.0\r\nWARC-Type: conversion\r\n\r\nan owl\r\n", "WET", None),
    ],
    ids=range(14),
)
def test_another_form_is_refused_with_both_cures(read, text, cause, cure):
    with pytest.raises(UserError, match=f"{cause}.*format=text"):
        read(text)
    assert read(text, format="text") == [line for line in text.splitlines() if line]
    if cure:
        assert read(text, **cure) == SAID


ORDINARY = [
    *map(
        led_by,
        ["{} ", "{}. ", "{}.\t", "{}) ", "-\t", "\t", "3:{} ", "Ge1:{} ", "1.{} ", "v1.{}.0 ", "{}th "],
    ),
    *map(led_by, ["19{:02} ", "2024-03-{:02} ", "{:02}-03-2024 ", "{}-Mar-2024 ", "2024-03-01T10:{:02} "]),
    *map(led_by, ["FY20{:02} ", "2024-W{:02} ", "19{:02}s ", "1914-19{:02} ", "Q{}: ", "w{} w0 ", "<s> "]),
    "<i>An owl</i> sat.\n" + as_lines(SAID) + "It\tflew <b>off</b>.\n",
    "Owls,hens\nAn owl, a hen, a fox.\nIt flew.\n",
    "\n".join(as_lines(sentences(6, seed)) for seed in range(20)),
    "\n".join(as_lines(f"{text.capitalize()}." for text in sentences(6, seed)) for seed in range(20)),
    "\n".join(as_lines(text.capitalize() for text in textwrap.wrap(each, 60)) for each in TOLD),
    "\n".join([as_lines(textwrap.wrap(" ".join(SAID), 62)[:4])] * 9),
    "\n\n".join(TOLD),
    as_lines(TOLD),
]


@pytest.mark.parametrize("text", ORDINARY, ids=range(len(ORDINARY)))
def test_ordinary_text_is_read_as_lines(read, text):
    assert read(text) == read(text, format="text")


@pytest.mark.parametrize("seed", range(10))
def test_wrapping_at_any_usual_width_is_undone(read, seed):
    texts = paragraphs(20, seed)
    assert read(wrapped(texts, random.Random(seed).randint(35, 120))) == texts


def test_a_typed_record_wins(read):
    for text in (wrapped(TOLD), led_by("utt{:05} ")):
        assert read(text, record="line") == read(text, format="text")
    assert read("an owl\nsat\n\nit flew\n", record="paragraph") == ["an owl sat", "it flew"]


@pytest.mark.parametrize(("text", "count"), [("an owl sat", 3), ("owl", 400)])
def test_a_key_that_changes_midway_is_refused(read, text, count):
    rows = [{"id": "a 1", "text": "a hen"}] * 20 + [{"id": "a 2", "body": text}] * count
    with pytest.raises(UserError, match=r"has no field 'text', but 'id', 'body'.*skip_bad=true"):
        read(as_lines(map(json.dumps, rows)))
    assert read(as_lines(map(json.dumps, rows)), skip_bad=True) == ["a hen"] * 20


@pytest.mark.parametrize(
    ("first", "later", "field"),
    [
        ({"text": "a hen", "body": None}, {"text": None, "body": "an owl sat"}, "text"),
        ({"doc": {"text": "a hen"}}, {"doc": {"body": "an owl sat"}}, "doc.text"),
    ],
)
def test_a_null_or_a_nested_key_does_not_hide_the_change(read, first, later, field):
    with pytest.raises(UserError, match=r"body'.*skip_bad=true"):
        read(as_lines(map(json.dumps, [first] * 60 + [later] * 3)), text_field=field)


def test_rows_may_leave_out_a_null_text(read):
    rows = [{"title": "no owl"}, {"title": "an owl", "text": "it sat"}, {"error": "not found"}] * 200
    assert read(as_lines(map(json.dumps, rows))) == ["it sat"] * 200


@pytest.fixture
def trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def trained(text, *settings):
        (tmp_path / "corpus").write_text(text)
        distlm("prepare", "corpus", "--out", "data", *WHOLE, *settings).ok()
        return ngram(tmp_path / "data", tmp_path / "model", "smoothing=additive", "order=2")

    return trained


def tokens(model, file, *settings):
    return distlm("eval", model, file, *settings, "--json").json()["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [["record=paragraph"], []])
def test_a_model_of_paragraphs_joins_only_text_that_has_them(trained, tmp_path, settings):
    model = trained(wrapped(TOLD), *settings)
    assert records(tmp_path / "data", "train") == [text.replace(".", " .") for text in TOLD]
    for text in (wrapped(paragraphs(5, 1)), wrapped([" ".join(TOLD[:2])]), "an owl\nsat\n\nit flew\n"):
        (tmp_path / "text").write_text(text)
        for command in ("eval", "score"):
            found, typed, by_line = (
                distlm(command, model, "text", *record).ok().out
                for record in ([], ["record=paragraph"], ["record=line"])
            )
            assert found == typed != by_line
    for text in (
        as_lines(TOLD),
        as_lines(SAID),
        as_lines([*sentences(40), "", *sentences(40, 1)]),
        as_lines(json.dumps({"text": each}) for each in SAID),
        "owl",
    ):
        (tmp_path / "text").write_text(text)
        assert len(distlm("score", model, "text").json_lines()) == len(text.splitlines())


@pytest.mark.parametrize("count", [30, 400])
def test_a_model_of_paragraphs_refuses_wrapped_text_that_shows_none(trained, tmp_path, count):
    model = trained(wrapped(TOLD))
    (tmp_path / "text").write_text(wrapped(paragraphs(count)).replace("\n\n", "\n"))
    distlm("eval", model, "text").refused("no blank lines", "record=file")
    assert tokens(model, "text", "record=file") < tokens(model, "text", "record=line")


def test_a_few_files_of_lines_leave_a_corpus_one_of_paragraphs(trained, tmp_path):
    (tmp_path / "note").write_text(as_lines(TOLD[:2]))
    model = trained(wrapped(TOLD), "note")
    assert len(distlm("score", model, "corpus").json_lines()) == len(TOLD)


def test_a_model_of_lines_keeps_wrapped_lines_apart(trained):
    model = trained(wrapped(TOLD), "record=line")
    assert tokens(model, "corpus") == tokens(model, "corpus", "record=line")
    assert len(distlm("score", model, "corpus").json_lines()) == len(wrapped(TOLD).splitlines())


def test_results_without_their_text_are_never_for_other_records_than_expected(trained, tmp_path):
    model = trained(as_lines(TOLD))
    (tmp_path / "text").write_text(wrapped(TOLD))
    assert tokens(model, "text") == tokens(model, "corpus")
    result = distlm("score", model, "corpus", "text")
    result.refused("hard-wrapped", "record=paragraph", "record=line")
    assert not result.out
    distlm("score", model, "text", "--out", "out").ok()
    assert [json.loads(row)["text"] for row in (tmp_path / "out/text.jsonl").read_text().splitlines()] == TOLD


def test_blank_records_and_split_cells_carry_over_unless_they_are_set(trained, tmp_path):
    model = trained("an owl\n\nit sat\n", "keep_blank=true", "split_lines=true")
    assert [tokens(model, "corpus", *setting) for setting in ([], ["keep_blank=false"])] == [7, 6]
    assert [row["tokens"] for row in distlm("score", model, "corpus").json_lines()] == [3, 0, 3]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": "an owl\nit sat"}))
    for setting, count in (([], 6), (["split_lines=false"], 5)):
        assert tokens(model, "rows.jsonl", *setting) == count
        assert [row["tokens"] for row in distlm("score", model, "rows.jsonl", *setting).json_lines()] == [
            count
        ]


def test_every_command_refuses_before_it_writes(trained, tmp_path):
    model = trained(as_lines(SAID))
    (tmp_path / "text").write_text(led_by("utt{} "))
    for command in (
        ["prepare", "corpus", "text", "--out", "out"],
        ["eval", model, "text"],
        ["score", model, "corpus", "text"],
        ["score", model, "corpus", "text", "--out", "out"],
    ):
        (result := distlm(*command)).refused("format=kaldi", "format=text")
        assert not result.out and not (tmp_path / "out").exists()


def write_parquet(table, path):
    pq.write_table(table, path, store_schema=False, write_statistics=False)


def write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("column", ["text", "other", "nested"])
@pytest.mark.parametrize(("name", "write"), [("a.parquet", write_parquet), ("a.arrow", write_arrow)])
def test_a_repeated_text_is_never_expanded_all_at_once(tmp_path, name, write, column):
    short, long, count = "an owl", "it sat " * 70_000, 400
    repeated = pa.DictionaryArray.from_arrays([0] * count + [1] * count, [short, long])
    cells = pa.StructArray.from_arrays([repeated], ["inner"]) if column == "nested" else repeated
    write(pa.table({"text": [short] * 2 * count} | {column: cells}), tmp_path / name)
    config, lengths = ReadingConfig(), []
    span, before = Span.of(Folder(tmp_path / name).entry(), config), pa.total_allocated_bytes()
    for rows in read_rows(Reading(span, config, keeps_columns=True)):
        assert pa.total_allocated_bytes() - before < 2**27 < count * len(long)
        assert rows.texts.nbytes < 2**22
        lengths += map(len, rows.texts.to_pylist())
    assert lengths == [len(short)] * count + [len(long if column == "text" else short)] * count


def test_one_long_text_does_not_make_every_batch_small(tmp_path):
    texts = ["it sat " * 140_000, *(f"owl {at}" for at in range(5000))]
    write_parquet(pa.table({"text": texts}), tmp_path / "a.parquet")
    write_arrow(pa.table({"text": pa.array(texts, pa.string_view())}), tmp_path / "a.arrow")
    for name in ("a.parquet", "a.arrow"):
        config = ReadingConfig()
        batches = list(read_records(Reading(Span.of(Folder(tmp_path / name).entry(), config), config)))
        assert len(batches) < 10 and pa.concat_arrays(batches).to_pylist() == texts
