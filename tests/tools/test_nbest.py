"""N-best lists and references in the forms that decoders and scoring tools write."""

import csv
import io
import json
import math
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.config.schema import RescoreConfig
from distlm.errors import UserError
from distlm.store.folder import Folder
from distlm.tools.rescoring.nbest import read_lists, words_of
from distlm.tools.rescoring.references import read_references

from support import distlm

ROWS = [("7", "a cat sat", -1.0), ("7", "a hat", -math.inf), ("8", "it rains", -2.5), ("8", "", -3.0)]
OBJECTS = [{"utt": int(name), "hyp": {"text": text, "Score": score}} for name, text, score in ROWS]
NESTED = {"id_field": "utt", "text_field": "hyp.text", "score_field": "hyp.score"}
TRUTH = ["a cat, sat", "it rains"]


def each_row(form):
    return "".join(form.format(*row) + "\n" for row in ROWS)


def as_parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


def as_arrow(rows):
    batch = pa.RecordBatch.from_pylist(rows)
    return batch.schema.serialize().to_pybytes() + batch.serialize().to_pybytes()


LISTS = {
    "moses": (each_row("{} ||| {} ||| LM0= -4 -5 ||| {} ||| 0=0 1=1"), {}),
    "phrases": (each_row("{} ||| {} |0-2| ||| f= 1 ||| {}").replace("cat", "|3-3| cat"), {}),
    "marks": (each_row("{} ||| <s> {} </s> ||| f= 1 ||| {}"), {}),
    "start-marks": (each_row("{} ||| <s> {} ||| f= 1 ||| {}"), {}),
    "aligned": (each_row("{} ||| {} ||| 0-0 1-1 ||| WordScores= -1 -2 ||| F0= 1 ||| {}"), {}),
    "soft-aligned": (each_row("{} ||| {} ||| 0.9,0.1 1e-05,1 ||| F0= 1 ||| {}"), {}),
    "a.tsv": ("Beams\nID\tText\tSCORE\n" + each_row("{}\t{}\t{}"), {}),
    "b.csv": (
        "utt;hyp;am\n" + each_row("{};{};{}"),
        {"id_field": "utt", "text_field": "hyp", "score_field": "am"},
    ),
    "c.tsv": (each_row("{0}\t{2}\t{1}"), {"id_field": "1", "text_field": "3", "score_field": "2"}),
    "d.jsonl": ("".join(json.dumps(row) + "\n" for row in OBJECTS), NESTED),
    "no-suffix": ("".join(json.dumps(row) + "\n" for row in OBJECTS), NESTED),
    "e.json": (json.dumps(OBJECTS, indent=2), NESTED),
    "g.arrow": (as_arrow(OBJECTS), NESTED),
    "f.parquet": (as_parquet(OBJECTS), NESTED),
}
REFERENCES = [
    ("kaldi", "8 it rains\n7 a cat, sat\n", {}),
    ("tabs", "8\tit rains\n\n7\ta cat, sat\n", {}),
    ("no-break", "8\xa0it\xa0rains\n7\xa0 a cat, sat\n", {}),
    ("bars", "8 ||| it rains\n7 ||| a cat, sat\n", {}),
    ("a.trn", "it rains (8)\n<s> a cat, sat </s> (7) \n", {}),
    ("plain", "a cat, sat\nit rains\n\n", {}),
    ("plain.csv", "a cat, sat\nit rains\n", {}),
    ("quoted.csv", '"a cat, sat"\nit rains\n', {}),
    ("bare.csv", '8,it rains\n,\n7,"a cat, sat"\n', {}),
    ("any-header.csv", "utt;truth\n8;it rains\n7;a cat, sat\n", {}),
    ("quoted.tsv", '"8"\t"it rains"\n"7"\t"a cat, sat"\n', {}),
    ("id-last.tsv", "it rains\t8\na cat, sat\t7\n", {}),
    ("two-lines.csv", '8,"it\nrains"\n7,"a cat, sat"\n', {}),
    ("two-lines.tsv", '8\t"it\nrains"\n7\ta cat, sat\n', {}),
    ("wide.tsv", "Text\tspeaker\tutt\nit rains\tx\t8\na cat, sat\ty\t7\n", {}),
    ("numbered.tsv", "8\tx\tit rains\n7\ty\ta cat, sat\n", {"reference_field": "3"}),
    ("a.jsonl", '{"id": 8, "r": "it rains"}\n{"id": 7, "r": "a cat, sat"}\n', {"reference_field": "r"}),
    ("manifest", '{"text": "a cat, sat"}\n{"text": "it rains"}\n', {}),
]


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Folder(tmp_path / name).entry()

    return saved


def rows_of(lists):
    return [(each.id, " ".join(words_of(each.text)), each.score) for each in lists.hypotheses]


def written_and_read(lists, saved):
    lists.write(((each, -1.5, each.score) for each in lists.hypotheses), out := io.StringIO())
    suffix = {"text": "nbest", "csv": "tsv", "tsv": "tsv"}.get(lists.format, "jsonl")
    text = out.getvalue().replace("distlm= ", "other= ")  # Moses format is refused once it is rescored.
    return read_lists(saved(f"out.{suffix}", text), lists.config)


@pytest.fixture
def references(saved):
    def references(name, content, lists=LISTS["moses"][0], **settings):
        found = read_references(
            saved(name, content), read_lists(saved("lists", lists), RescoreConfig(**settings))
        )
        return [" ".join(words_of(text)) for text in found]

    return references


@pytest.mark.parametrize("name", LISTS)
def test_each_form_of_list_is_read_written_and_read_back(saved, name):
    content, settings = LISTS[name]
    lists = read_lists(saved(name, content), RescoreConfig(**settings))
    assert rows_of(lists) == rows_of(written_and_read(lists, saved)) == ROWS


def test_beams_without_ids_are_read_by_the_messages_cure(saved):
    file, settings = saved("beams.tsv", each_row("{1}\t{2}")), {"text_field": "1", "score_field": "2"}
    with pytest.raises(UserError, match="text_field=1 score_field=2 list_size="):
        read_lists(file, RescoreConfig())
    for size, cause in ((None, "no field 'id'.*list_size"), (3, "does not divide")):
        with pytest.raises(UserError, match=cause):
            read_lists(file, RescoreConfig(**settings, list_size=size))
    lists = read_lists(file, RescoreConfig(**settings, list_size=2))
    expected = [(str(at // 2), *row[1:]) for at, row in enumerate(ROWS)]
    assert rows_of(lists) == rows_of(written_and_read(lists, saved)) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a", "0 ||| a ||| b ||| f= 1 ||| -1", "the score 'f= 1'"),
        ("a", "0 ||| a ||| f= 1 ||| inf", "the score 'inf'"),
        ("a.csv", "id,text,am\n0,a,1", "set score_field to .*'am'"),
        ("a.csv", "id,text,score\n0,a,1\n,b,1", "row 2: the id is empty"),
    ],
)
def test_a_doubtful_list_is_refused(saved, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_lists(saved(name, content), RescoreConfig())


@pytest.mark.parametrize(("name", "content", "settings"), REFERENCES, ids=[each[0] for each in REFERENCES])
def test_each_form_of_reference_is_matched(references, caplog, name, content, settings):
    assert references(name, content, **settings) == TRUTH
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("form", ["{} {}", "{}\t{}", "{1} ({0})", '{},"{}"', '{{"id": "{}", "text": "{}"}}'])
@pytest.mark.parametrize("ids", ["7 9", "7 x", "007 008", "8 9", "7.0 8.0", "u7 u8", "7 7", "7 8 8"])
def test_ids_that_do_not_match_never_fall_back_to_order(references, form, ids):
    content = "".join(form.format(*each) + "\n" for each in zip(ids.split(), TRUTH * 2, strict=False))
    with pytest.raises(UserError, match=r"no reference for|twice"):
        references("truth", content)


@pytest.mark.parametrize(
    "form", ["{} anna it rains today", "it rains today anna ({})", '{{"text": "u{} it rains"}}']
)
def test_labels_are_not_read_as_words(references, form):
    lists = "".join(f"{at} ||| it rains today ||| ||| 0\n" for at in range(10))
    with pytest.raises(UserError, match="remove any ids or speakers"):
        references("truth", "\n".join(map(form.format, range(10))), lists)


def test_plain_lines_may_start_with_numbers(references):
    lists = "0 ||| 1 2 ||| ||| 0\n1 ||| 5 cats ||| ||| 0\n"
    assert references("truth", "1 2\n5 cats\n", lists) == ["1 2", "5 cats"]
    with pytest.raises(UserError, match="reference_format=lines"):
        references("truth", "3 cats\n4 hats\n", lists)
    assert references("truth", "3 cats\n4 hats\n", lists, reference_format="lines") == ["3 cats", "4 hats"]


def test_what_is_left_out_or_doubtful_in_references_is_said(references, caplog):
    assert references("truth", "7\n8 it\n9 more\n", "7 ||| a\xa0b ||| ||| 0\n8 ||| c ||| ||| 0") == ["", "it"]
    assert "no list, such as '9'" in caplog.text and "U+00A0" in caplog.text
    with pytest.raises(UserError, match="reference_field=3"):
        references("truth.tsv", "7\tanna\ta cat\n8\tbob\tit rains\n")
    with pytest.raises(UserError, match="set reference_field to one of"):
        references("truth.jsonl", '{"id": 7, "truth": "a"}')


def test_a_row_of_totals_is_warned_of(saved, caplog):
    read_lists(saved("a.csv", "id,text,score\n0,a,-1\n0,b,-2\nTotal,,-3\n"), RescoreConfig())
    assert "ends with 'Total'" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "7 A anna 0.00 1.50 a cat\n8 A bob 1.50 2.00 it rains\n",
        ';; LABEL "O" "Overall"\n;;\ntalk 1 anna 0 1.5 <o,f0,female> a cat\ntalk 1 bob 1.5 2.25 it rains\n',
    ],
)
@pytest.mark.parametrize("form", ["auto", "lines"])
def test_stm_is_refused(references, content, form):
    with pytest.raises(UserError, match="is STM"):
        references("truth", content, reference_format=form)


@pytest.mark.filterwarnings("error")
def test_ruled_out_hypotheses_lose_and_odd_spaces_stay(models, tmp_path):
    rows = [(0, "w1 \xa0 w2\fw3 </s>", -9), (0, "w1", "-inf"), (0, "w2", "-inf"), (1, "w3", "-inf")]
    (tmp_path / "lists").write_text("".join("{} ||| {} ||| ||| {}\n".format(*row) for row in rows))
    (tmp_path / "truth").write_text("w1 \xa0 w2\fw3\nw3\n")
    command = ["rescore", models["ngram"], tmp_path / "lists"]
    assert distlm(*command, "--weight", 1, "--best").ok().out == "w1 \xa0 w2\fw3\nw3\n"
    assert distlm(*command, "--weight", 0).ok().out.count("||| -inf\n") == 3
    rates = distlm(*command, "--references", tmp_path / "truth", "--tune", "--json").json()
    assert (rates["wer"], rates["words"]) == (0, 3)  # A lone no-break space is no word.


@pytest.mark.parametrize("name", ["lists", "lists.tsv", "lists.csv", "lists.jsonl"])
def test_odd_words_survive_writing_and_reading(saved, name):
    draw, characters = random.Random(name), "ab\xa0\f\v\x1c\x85\u2028\u3000\"',;|=+-@\\(){}é我😀#"
    for _ in range(20):
        words = [
            "".join(draw.choices(characters, k=draw.randint(1, 3))).replace("|||", "|") for _ in range(9)
        ]
        rows = [(f"u{at // 3}", " ".join(draw.sample(words, draw.randrange(4))), -at / 4) for at in range(9)]
        text, keys = io.StringIO(), ("id", "text", "score")
        if name == "lists":
            text.writelines("{} ||| {} ||| f= 0 ||| {}\n".format(*row) for row in rows)
        elif name == "lists.jsonl":
            text.writelines(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)
        else:
            csv.writer(text, "excel-tab" if name == "lists.tsv" else "excel").writerows([keys, *rows])
        lists = read_lists(saved(name, text.getvalue()), RescoreConfig())
        again = written_and_read(lists, saved)
        assert [each[:3] for each in lists.hypotheses] == [each[:3] for each in again.hypotheses] == rows


def damaged(content, draw):
    content = bytearray(content.encode() if isinstance(content, str) else content)
    pieces = [
        *b'||| \t , ; " ( ) [ { } \\ud800 nan -inf 1e999 null text id \xff \0 \xc2\xa0 |0-0|'.split(b" "),
        b" ",
        b"\n",
        b"\r",
    ]
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(len(content) + 1)
        piece = draw.choice([*pieces, b"", b"9", content[draw.randrange(at + 1) : at][:99]])
        content[at : at + draw.choice([0, 0, 1, 5])] = piece * draw.choice([1, 1, 1, 2, 5000])
    return bytes(content)


@pytest.mark.slow
def test_any_input_gives_a_result_or_a_users_error(saved, rounds=150, seed=0):
    draw, clean, refused = (
        random.Random(seed),
        read_lists(saved("clean", LISTS["moses"][0]), RescoreConfig()),
        0,
    )
    tracemalloc.start()
    try:
        for _ in range(rounds):
            name, (content, settings) = draw.choice(list(LISTS.items()))
            try:
                lists = read_lists(saved(name, damaged(content, draw)), RescoreConfig(**settings))
            except UserError:
                refused += 1
            else:
                assert len(written_and_read(lists, saved).hypotheses) == len(lists.hypotheses)
            name, content, settings = draw.choice(REFERENCES)
            clean.config = RescoreConfig(**settings)
            try:
                assert len(read_references(saved(name, damaged(content, draw)), clean)) == 2
            except UserError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 2**29
    finally:
        tracemalloc.stop()
    assert 0 < refused < 2 * rounds
