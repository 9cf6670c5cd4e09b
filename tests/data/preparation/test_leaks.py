"""Held-out text keeps its share and its neighbours, and is never trained on."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from distlm.data.dataset import SPLITS
from distlm.data.preparation.splitting import Passages

from support import distlm, manifest, records, vocabulary

EVERY_WORD = ["vocab.min_count=1", "vocab.count_on=all"]
UNDRAWN = ["split.valid=0", "split.test=0"]


def sentences(count, seed=0, shortest=6, longest=40):
    draw = random.Random(seed)
    lengths = [draw.randint(shortest, longest) for _ in range(count)]
    return [" ".join(f"w{draw.randrange(3000)}" for _ in range(length)) for length in lengths]


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepare(files, *arguments, out="data"):
        for name, lines in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("\n".join(lines) + "\n")
        err = distlm("prepare", *arguments, "--out", out, *EVERY_WORD).ok().err
        return {split: records(tmp_path / out, split) for split in SPLITS}, err

    return prepare


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("c.train.txt c.valid.txt c.test.txt", "train valid test"),
        ("Train/1.txt Dev/1.txt Dev/2.txt", "train valid valid"),
        ("train-00000-of-00001 validation-00000-of-00001 more.txt", "train valid train"),
        ("trainset.txt testset.txt", "train test"),
        ("train_big.txt test_small.txt", "train test"),
        ("train_text.txt test_sentences.txt extra.txt", "train test train"),
        ("train-clean-100/a dev-clean/a test-other/a lm-norm.txt", "train valid test train"),
        ("corpusTrain.txt corpusTest.txt held-out.txt", "train test valid"),
        ("eng.train eng.testa eng.testb", "train valid test"),
        ("europarl.en newsdev2014.en newstest2014.en", "train valid test"),
        ("train.txt dev.txt eval.txt", "train valid test"),
        ("train.txt eval.txt test.txt", "train valid test"),
        ("news.txt news_dev.txt more.txt", "train valid train"),
        ("books.txt test2016.txt", "train test"),
        ("train/the-test-match.txt test/night-train.txt", "train test"),
        ("the-test-match.txt latest.txt owls.txt", "train train train"),
        ("the-test-match.txt night-train.txt owls.txt", "train train train"),
        ("test/1.txt test/2.txt", "train train"),
    ],
)
@pytest.mark.parametrize("way", ["in", "in/*", "files"])
def test_files_that_are_named_as_held_out_go_to_their_splits(prepare, names, splits, way):
    files = {f"in/{name}": [f"file w{number}"] for number, name in enumerate(names.split())}
    found, err = prepare(files, *(files if way == "files" else [way]), *UNDRAWN)
    for (name, (line,)), split in zip(files.items(), splits.split(), strict=True):
        assert [own for own in SPLITS if line in found[own]] == [split]
        assert (name in "".join(note for note in err.splitlines() if "held out" in note)) == (
            split != "train"
        )
    assert err.count("warning") == err.count("has no effect") == len(set(splits.split()) - {"train"})


def test_a_named_split_is_not_also_drawn_and_yields_to_a_given_one(prepare):
    files = {"in/train.txt": sentences(100), "in/test.txt": ["an owl"], "other.txt": ["a hen"]}
    found, _ = prepare(files, "in")
    assert (len(found["train"]), len(found["valid"]), found["test"]) == (95, 5, ["an owl"])
    given, err = prepare({}, "in", "--test", "other.txt", out="given")
    assert given == found | {"test": ["a hen"]} and "left out" in err and "in/test.txt" in err


def test_a_folder_above_the_input_names_no_split(prepare):
    files = {"dev/project/a.txt": ["an owl"], "books/b.txt": ["a hen"]}
    assert prepare(files, "dev/project", "books", *UNDRAWN)[0]["train"] == ["an owl", "a hen"]


@pytest.mark.parametrize("count", [30, 2000])
def test_splits_keep_their_shares_of_a_repeated_line(prepare, count):
    lines = [line if number % 4 else "yeah" for number, line in enumerate(sentences(count))]
    found, _ = prepare({"text": lines}, "text", "split.valid=0.1", "split.test=0.2")
    assert [len(found[split]) for split in SPLITS] == [count * 7 // 10, count // 10, count // 5]
    assert found["train"].count("yeah") == pytest.approx(len(found["train"]) / 4, rel=0.25)
    assert Counter(itertools.chain(*found.values())) == Counter(lines)


def test_passages_are_held_out_from_all_over_the_text_for_any_tokenizer(prepare, tmp_path):
    lines = [f"n{number}" for number in range(8000)]
    found, _ = prepare({"text": [f"{line}\n" for line in lines]}, "text")
    for split in ("valid", "test"):
        numbers = np.array([int(line[1:]) for line in found[split]])
        assert np.mean(np.diff(numbers) == 1) > 0.9
        assert np.histogram(numbers, 4, (0, len(lines)))[0].min() > 50
    prepare({"dense": lines}, "dense", "tokenizer.fold_digits=true", out="folded")
    one, other = (manifest(tmp_path / name)["splits"]["test"] for name in ("data", "folded"))
    assert one["text_fingerprint"] == other["text_fingerprint"]


def test_blank_records_can_be_kept_in_drawn_splits(prepare):
    found, _ = prepare({"text": ["owl", ""] * 1000}, "text", "keep_blank=true")
    assert [found[split].count("") for split in SPLITS] == pytest.approx([900, 50, 50], abs=8)


def test_passages_have_exact_shares_and_stay_where_they_are():
    draw = random.Random(0)
    for _ in range(200):
        count, valid, test = draw.randint(1, 20_000), draw.uniform(0, 0.4), draw.uniform(0, 0.4)
        splits = Passages.drawn(count, valid, test).of_records()
        assert len(splits) == count
        assert np.bincount(splits, minlength=3)[1:] == pytest.approx([valid * count, test * count], abs=1)
        settled = count // 2 if count > 300 else 0
        assert (Passages.drawn(2 * count, valid, test).of_records() == np.tile(splits, 2))[:settled].all()
        assert ((Passages.drawn(count, 0, test).of_records() == 2) == (splits == 2))[:settled].all()


def edited(line, draw, edit):
    words = line.split()
    place = draw.randrange(len(words))
    return " ".join(
        {
            "none": words,
            "first": words[1:],
            "last": words[:-1],
            "dropped": [*words[:place], *words[place + 1 :]],
            "changed": [*words[:place], "owl", *words[place + 1 :]],
            "added": [*words[:place], "owl", *words[place:]],
            "style": ['"', *map(str.upper, words[:-1]), "!", '"'],
        }[edit]
    )


@pytest.mark.parametrize("edit", ["none", "first", "last", "dropped", "changed", "added", "style"])
def test_training_leaves_out_copies_and_near_copies(prepare, tmp_path, edit):
    draw, own, held_out = random.Random(1), sentences(100, 1), sentences(500, 2, longest=90)
    copies = [edited(line, draw, edit) for line in held_out]
    files = {"a": own[:50] + copies + own[50:], "b": held_out}
    found, err = prepare(files, "a", "--test", "b", "split.valid=0")
    assert found == {"train": own, "valid": [], "test": held_out}
    assert "leaves out 500 records" in err
    counts = {word: count for word, count in vocabulary(tmp_path / "data").items() if count}
    assert counts == {"</s>": 100, **Counter(" ".join(own).split())}


def test_copies_are_kept_on_request_and_nothing_else_is_no_training_text(prepare):
    lines = sentences(20)
    command = ["a", "--test", "b", "split.valid=0"]
    found, err = prepare({"a": lines, "b": lines}, *command, "split.keep_copies=true")
    assert found["train"] == found["test"] == lines and "leaves out" not in err
    distlm("prepare", *command, "--out", "none").refused("copy", "split.keep_copies=true")


def test_copies_of_drawn_records_are_left_out(prepare):
    lines = sentences(500)
    found, _ = prepare({"text": lines + lines[::-1]}, "text")
    assert len(found["valid"]) == len(found["test"]) == 50
    held_out = {*found["valid"], *found["test"]}
    assert found["train"] == [line for line in lines + lines[::-1] if line not in held_out]


def test_short_and_formulaic_records_are_no_copies(prepare):
    form = "the vote on the {} report will take place on {} at noon in the {} hall"
    held_out = ["we took the last bus", "= = = Early life = = =", form.format("Owl", "Monday", "great")]
    lines = [held_out[0], "= = = Later life = = =", form.format("Hen", "Friday", "small")]
    lines += [" ".join(reversed(held_out[2].split())), "the vote on the Owl report"]
    found, _ = prepare({"a": [*lines, held_out[1]], "b": held_out}, "a", "--test", "b", "split.valid=0")
    assert found["train"] == lines


def test_lines_of_a_template_are_no_copies_of_each_other(prepare):
    lines = [f"what is the weather like in city{number}" for number in range(40)]
    found, _ = prepare({"a": lines[5:] + [lines[0]] * 9, "b": lines[:5]}, "a", "--test", "b", "split.valid=0")
    assert found["train"] == lines[5:]


def test_a_book_with_scattered_edits_is_a_copy_and_one_with_the_same_licence_is_not(prepare):
    draw, (licence,) = random.Random(0), sentences(1, 9, 400, 400)
    books = [f"{licence} {text} {licence}" for text in sentences(40, 3, 800, 3000)]
    revised = [
        " ".join("owl" if draw.random() < 0.005 else word for word in book.split()) for book in books[:20]
    ]
    files = {f"a/{number:02}": [book] for number, book in enumerate(revised + books[20:])}
    files |= {f"b/{number:02}": [book] for number, book in enumerate(books[:20])}
    assert prepare(files, "a", "--test", "b", "record=file", "split.valid=0")[0]["train"] == books[20:]
