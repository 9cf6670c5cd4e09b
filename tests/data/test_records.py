import random
import textwrap

import pytest

from distlm.config.schema import ReadingConfig
from distlm.data.readers import read_records, spans
from distlm.data.readers.spans import Reading, Span
from distlm.store.folder import Folder

from support import distlm, records

TEXT = "\ufeffone two\r\nthree\r\n \r\n\r\nfour\r\nfive\r\n"
WHOLE = ["vocab.min_count=1", "split.valid=0", "split.test=0"]


@pytest.mark.parametrize("batch_bytes", [5, 2**20])
@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("record=line", ["one two", "three", "four", "five"]),
        ("record=paragraph", ["one two three", "four five"]),
        ("record=file", ["one two three four five"]),
        ("keep_blank=true", ["one two", "three", "", "", "four", "five"]),
    ],
)
def test_prepare_eval_and_score_agree_on_the_records(
    models, tmp_path, monkeypatch, batch_bytes, setting, expected
):
    monkeypatch.setattr(spans, "BATCH_BYTES", batch_bytes)
    (file := tmp_path / "text").write_bytes(TEXT.encode())
    distlm("prepare", file, "--out", tmp_path / "data", setting, *WHOLE).ok()
    assert records(tmp_path / "data", "train") == expected
    distlm("ngram", tmp_path / "data", "--out", tmp_path / "own", "order=2").ok()
    assert distlm("eval", tmp_path / "own", file, setting, "--json").json()["tokens"] == 5 + len(expected)
    scored = distlm("score", models["ngram"], file, setting).json_lines()
    assert [row["tokens"] for row in scored if row["tokens"]] == [len(each.split()) + 1 for each in expected]


def test_mistakes_get_one_line(tmp_path, monkeypatch):
    (tmp_path / "rows.csv").write_text("text\na\n")
    (tmp_path / "text").write_text("a\n\n" + "some words\n" * 9)
    out = ["--out", tmp_path / "data"]
    distlm("prepare", tmp_path / "rows.csv", *out, "record=file").refused("plain text")
    distlm("prepare", tmp_path / "text", *out, "record=file", "keep_blank=true").refused("drop one")
    monkeypatch.setattr(spans, "MAX_RECORD_CHARACTERS", 50)
    distlm("prepare", tmp_path / "text", *out, "record=paragraph").refused("line 3", "limit")
    distlm("prepare", tmp_path / "text", *out, "record=paragraph", "skip_bad=true", *WHOLE).ok()
    assert records(tmp_path / "data", "train") == ["a"]


@pytest.mark.parametrize(
    ("line", "settings", "is_noted"),
    [
        ("the u.s. does n't know , says mr. <unk> .", [], True),
        ("the u.s. does n't know , says mr. <unk> .", ["tokenizer=whitespace"], False),
        ("The U.S. doesn't know, says Mr. Smith.", [], False),
        ("nothing here , or there , would be split .", [], False),
    ],
)
def test_tokenised_text_that_is_split_again_is_noted(tmp_path, line, settings, is_noted):
    (tmp_path / "text").write_text(f"{line}\n" * 9)
    result = distlm("prepare", tmp_path / "text", "--out", tmp_path / "data", *WHOLE, *settings).ok()
    assert ("tokenizer=whitespace" in result.err) == is_noted


def test_a_bad_line_takes_its_whole_record(tmp_path):
    (file := tmp_path / "text").write_bytes(b"one\ncaf\xe9\ntwo\n\nthree\n")
    for name, expected in (("record=paragraph", ["three"]), ("keep_blank=true", ["one", "two", "", "three"])):
        distlm("prepare", file, "--out", tmp_path / name[:4], name, "skip_bad=true", *WHOLE).ok()
        assert records(tmp_path / name[:4], "train") == expected


def test_marks_around_a_record_change_nothing(models, tmp_path):
    (plain := tmp_path / "plain").write_text("w1 w2\nw3\n\nw2 w2\n")
    (marked := tmp_path / "marked").write_text("<s> w1 w2 </s> \r\nw3 </s>\n<s> </s>\n <s>w2 w2</s>")
    distlm("prepare", marked, "--out", tmp_path / "data", *WHOLE).ok()
    assert records(tmp_path / "data", "train") == ["w1 w2", "w3", "w2 w2"]
    for command in ("eval", "score"):
        assert distlm(command, models["ngram"], marked).ok().out.replace("marked", "plain") == (
            distlm(command, models["ngram"], plain).out
        )


@pytest.mark.parametrize("seed", range(20))
def test_wrapping_agrees_with_textwrap_however_the_file_is_read(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    width = draw.randint(16, 40)
    monkeypatch.setattr(spans, "BATCH_BYTES", draw.choice([7, 50, 300, 2**20]))
    monkeypatch.setattr(spans, "MAX_RECORD_CHARACTERS", 100)

    def line():
        return " ".join("é" * draw.randint(1, width) for _ in range(draw.choice([1, 2, 5, 200])))

    lines = [line() for _ in range(6)]
    (file := tmp_path / "text").write_bytes((draw.choice(["\n", "\r\n"]).join(lines)).encode())
    config = ReadingConfig(wrap=width)
    pieces = Span.of(Folder(file).entry(), config).cut(draw.choice([400, 2**20]), config)
    found = [
        each for span in pieces for batch in read_records(Reading(span, config)) for each in batch.to_pylist()
    ]
    assert found == [each for line in lines for each in textwrap.wrap(line, width)]


def test_one_long_line_is_refused_with_a_cure_that_works(models, tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "MAX_RECORD_CHARACTERS", 100)
    (file := tmp_path / "text8").write_bytes(b" w1 w2" * 50 + b" " + b"x" * 40)
    out = ["--out", tmp_path / "data", *WHOLE]
    distlm("prepare", file, *out).refused("line 1", "wrap=")
    distlm("prepare", file, *out, "wrap=30").ok()
    assert records(tmp_path / "data", "train") == [" ".join(["w1 w2"] * 5)] * 10 + ["x" * 30, "x" * 10]
    assert distlm("eval", models["ngram"], file, "wrap=30", "--json").json()["tokens"] == 114
    assert len(distlm("score", models["ngram"], file, "wrap=30").lines()) == 12
    file.write_bytes(b"fine\n" + b"w1 " * 200 + b"\xff")
    distlm("prepare", file, "--out", tmp_path / "bad", "wrap=30").refused("line 2", "encoding=")
