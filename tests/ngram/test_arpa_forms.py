"""ARPA files as other toolkits write them, with odd words, and damaged."""

import random

import kenlm
import numpy as np
import pytest

from distlm import State, load
from distlm.errors import UserError
from distlm.ngram.arpa import read_arpa, write_arpa
from distlm.scoring import scorer
from distlm.scoring.scorer import Scorer
from distlm.store.folder import Folder

from fuzzing import TIMES, damaged, odd_words
from support import distlm

UNIGRAMS = ["-2\t<unk>", "-99\t<s>\t-0.5", "-1\t</s>", "-0.5\tthé\t-0.25", "-0.75\tvert\t-0.125"]
BIGRAMS = ["-0.25\t<s> thé\t-0.5", "-0.125\tthé vert\t-0.25"]


def arpa(*orders):
    counts = "".join(f"ngram {order}={len(lines)}\n" for order, lines in enumerate(orders, 1))
    sections = (f"\n\\{order}-grams:\n" + "\n".join(lines) + "\n" for order, lines in enumerate(orders, 1))
    return f"\\data\\\n{counts}{''.join(sections)}\n\\end\\\n"


CLEAN = arpa(UNIGRAMS, BIGRAMS, ["-0.0625\t<s> thé vert"])


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def scores(*arguments):
    return [each["log10_prob"] for each in distlm("score", *arguments, "--no-share-unknown").json_lines()]


def stepped(model, words, make_state):
    before, after, found = make_state(), make_state(), []
    model.BeginSentenceWrite(before)
    for word in words:
        found.append(model.BaseScore(before, word, after))
        before, after = after, before
    return found


@pytest.mark.parametrize("seed", range(3 * TIMES))
def test_odd_words_score_as_in_kenlm_on_every_path_and_after_a_round_trip(tmp_path, seed, monkeypatch):
    draw = random.Random(seed)
    words = list(dict.fromkeys(["\xa0", "page\f12", *odd_words(draw, 30, "\f\v" * (seed % 2))]))
    pairs = sorted({" ".join(draw.choices(words, k=2)) for _ in range(40)})
    unigrams = [f"{-draw.random():.3f}\t{word}" + draw.choice(["", "\t-0.25"]) for word in words]
    bigrams = [f"{-draw.random():.3f}\t{pair}" for pair in pairs]
    file = saved(tmp_path / "model.arpa", arpa(UNIGRAMS + unigrams, bigrams))
    pieces = [*words, *pairs, *"    \t\f\v\xa0"]
    texts = [f"vert {' '.join(draw.choices(pieces, k=4))}{draw.choice(pieces)}" for _ in range(40)]
    theirs = kenlm.Model(str(file))
    expected = pytest.approx(list(map(theirs.score, texts)), abs=1e-4)

    distlm("export", file, "--out", tmp_path / "imported").ok()
    distlm("export", tmp_path / "imported", "--format", "arpa", "--out", tmp_path / "again.arpa").ok()
    for path in (file, tmp_path / "imported", tmp_path / "again.arpa"):
        ours = load(path, share_unknown=False)
        assert list(map(ours.score, texts)) == expected
        assert ours.score_batch(texts) == expected
        assert [sum(each[0] for each in ours.full_scores(text)) for text in texts] == expected
        assert stepped(ours, words, State) == pytest.approx(stepped(theirs, words, kenlm.State), abs=1e-4)
    text = saved(tmp_path / "text", "\n".join(texts))
    assert scores(file, text) == expected
    monkeypatch.setattr(scorer, "_TABLE_BYTES", range(2**20))
    assert scores(file, text) == expected


def test_the_rule_reaches_lists_prepared_data_and_mixtures(tmp_path):
    file = saved(tmp_path / "model.arpa", arpa([*UNIGRAMS, "-3\t\xa0"], BIGRAMS))
    lists = saved(tmp_path / "lists", "0 ||| thé \xa0 vert ||| am= 0 ||| 0\n")
    for options in ([], ["--fold-case"]):
        (line,) = distlm("rescore", file, lists, "--weight", 1, *options).lines()
        assert float(line.split("|||")[-1]) == pytest.approx(load(file).score("thé \xa0 vert"), abs=1e-5)

    distlm("export", file, "--out", model := tmp_path / "imported").ok()
    text = saved(tmp_path / "text", "thé \xa0 vert\n" * 3)
    splits = ["--valid", saved(tmp_path / "valid", "vert thé"), "split.test=0"]
    distlm("prepare", text, "--out", tmp_path / "data", *splits, f"vocab.source={model}").ok()
    distlm("mix", model, file, "--fit", tmp_path / "data", "--out", tmp_path / "mixed").ok()
    assert load(tmp_path / "mixed").tokenize("thé \xa0 vert") == ["thé", "\xa0", "vert"]
    assert load(tmp_path / "mixed").score("thé \xa0 vert") == pytest.approx(load(file).score("thé \xa0 vert"))


def test_a_leading_byte_order_mark_is_dropped_on_every_path(tmp_path):
    model, text = load(saved(tmp_path / "model.arpa", CLEAN)), "\ufeffthé vert"
    found = [model.score(text), *model.score_batch([text, text.encode()])]
    assert [*found, sum(each[0] for each in model.full_scores(text))] == pytest.approx([-1.6875] * 4)
    assert model.tokenize(text) == ["thé", "vert"]


def test_the_first_of_two_entries_counts(tmp_path):
    file = saved(tmp_path / "model.arpa", arpa(["0\t</s>\t-0.5", *UNIGRAMS], ["-0.5\tthé vert"] * 2))
    text = saved(tmp_path / "text", "vert thé vert")
    assert scores(file, text) == pytest.approx([kenlm.Model(str(file)).score("vert thé vert")])
    warnings = distlm("score", file, text).err
    assert "line 9: '</s>' is listed again" in warnings
    assert "line 15: 'thé vert' is listed again" in warnings


def test_what_crosses_a_records_end_does_not_reach_a_text_without_a_start_mark(tmp_path):
    unigrams = [each.replace("</s>", "</s>\t-3") for each in UNIGRAMS]
    bigrams = ["-0.25\t</s> <s>", "-0.25\t<s> <s>", "-2\t</s> vert", "-0.125\tthé vert"]
    file = saved(tmp_path / "model.arpa", arpa(unigrams, bigrams))
    ours, theirs, texts = load(file), kenlm.Model(str(file)), ["thé vert", "vert"]
    for bos in (False, True):
        expected = pytest.approx([theirs.score(text, bos) for text in texts])
        assert [ours.score(text, bos) for text in texts] == expected
        assert ours.score_batch(texts, bos) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CLEAN.replace("ngram 3=1", "ngram 3=1\nngram 4=0\nngram 5=0"), -1.6875),
        (CLEAN.replace("-0.0625", "3.1e-07"), -1.625),
    ],
)
def test_an_empty_order_and_a_rounded_zero(tmp_path, text, expected):
    assert load(saved(tmp_path / "model.arpa", text)).score("thé vert") == pytest.approx(expected, abs=2e-7)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_a_file_is_utf_8_whatever_the_texts_encoding_is(tmp_path, encoding):
    text, setting = saved(tmp_path / "text", "thé vert", encoding), f"encoding={encoding}"
    file, other = (saved(tmp_path / f"{each}.arpa", CLEAN, each) for each in ("utf-8", encoding))
    assert scores(file, text, setting) == pytest.approx([-1.6875])
    assert f" {10 ** (1.6875 / 3):.2f} " in distlm("eval", file, file, text, setting).lines()[1]
    distlm("score", other, text, setting).refused(other.name, "UTF-8")
    result = distlm("eval", file, other, text, setting)
    assert (result.code, "UTF-8" in result.err) == (2, True)


def test_a_byte_that_is_not_utf_8_is_placed(tmp_path):
    file = saved(tmp_path / "model.arpa", CLEAN, "latin-1")
    distlm("score", file, saved(tmp_path / "text", "vert")).refused("line 10", "'th?'", "iconv")


@pytest.mark.filterwarnings("error")
def test_a_damaged_file_gives_a_model_or_a_users_error(tmp_path):
    more = [
        b"\nngram 4=0\n",
        b"\nngram 256=0\n",
        b"\n\\4-grams:\n",
        b"\n\\0-grams:\n",
        b"\n\\data\\\n",
        b"\t1",
    ]
    file, errors, models = tmp_path / "model.arpa", [], 0
    for content in damaged(CLEAN.encode(), 300, more):
        file.write_bytes(content)
        try:
            model = read_arpa(Folder(file).entry())
        except UserError as error:
            errors.append(str(error).encode())
            continue
        assert np.isfinite(Scorer(model).of_text("thé vert x thé", True, True)[0]), content
        if (models := models + 1) % 10 == 0 and model.order < 10:
            write_arpa(model, again := Folder(tmp_path / f"{models}.arpa"))
            assert read_arpa(again.entry()).vocabulary.words == model.vocabulary.words, content
    assert models > 10
    assert len(errors) > 100
    assert all(len(each) < 1000 and b"\n" not in each for each in errors)


def test_generated_text_keeps_a_no_break_space_that_is_a_token(tmp_path):
    entries = "-99\t<s>\n-99\t</s>\n-99\t<unk>\n0\t\xa0\n"
    (tmp_path / "a.arpa").write_text(f"\\data\\\nngram 1=4\n\n\\1-grams:\n{entries}\n\\end\\\n")
    assert distlm("generate", tmp_path / "a.arpa", "--max-words", 2).lines()[0] == "\xa0 \xa0"
