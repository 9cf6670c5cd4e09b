import gzip
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distlm.data import shards

from support import distlm, files, made_up_text, manifest, records, rows, train, vocabulary


def prepared(folder, text, *overrides, **held_out):
    folder.mkdir(exist_ok=True)
    (folder / "train.txt").write_text(text)
    options = []
    for name, content in held_out.items():
        (folder / f"{name}.txt").write_text(content)
        options += [f"--{name}", folder / f"{name}.txt"]
    distlm("prepare", folder / "train.txt", "--out", folder / "data", *options, *overrides).ok()
    return folder / "data"


def test_text_survives_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "BLOCK_TOKENS", 16)
    monkeypatch.setattr(shards, "SHARD_BLOCKS", 4)
    text = made_up_text(60)
    data = prepared(
        tmp_path, text.replace("\n", "\n \n"), "vocab.min_count=1", "split.valid=0", "split.test=0"
    )
    assert len(list(data.glob("train-*.parquet"))) > 5
    assert records(data, "train") == text.splitlines()
    assert vocabulary(data) == {"</s>": 60, "<unk>": 0, **Counter(text.split())}


def test_ids_beyond_sixteen_bits(tmp_path):
    text = " ".join(f"w{number}" for number in range(70_000))
    data = prepared(tmp_path, text, "vocab.min_count=1", "split.valid=0", "split.test=0")
    assert records(data, "train") == [text]


def test_one_held_out_file_leaves_the_other_split_to_be_drawn(tmp_path):
    data = prepared(tmp_path, made_up_text(300), "split.keep_copies=true", valid="w0 w1\n")
    assert records(data, "valid") == ["w0 w1"]
    assert (len(records(data, "train")), len(records(data, "test"))) == (285, 15)


def test_held_out_text_is_measured_apart_from_its_tokens(tmp_path):
    def measured(name, test, *settings):
        data = prepared(tmp_path / name, "an owl sat\n" * 2, "split.valid=0", *settings, test=test)
        split = manifest(data)["splits"]["test"]
        return split["bytes"], split["unknown_bytes"], split["text_fingerprint"]

    size, unknown, text = measured("words", "  an owl, naïve\n\nsat \n")
    assert (size, unknown) == (len("an owl, naïve\nsat\n".encode()), len(",naïve".encode()))
    assert measured("spaces", "an owl, naïve\r\nsat", "tokenizer=whitespace") == (size, unknown + 3, text)
    assert measured("other", "an owl, naïve\nsit\n")[2] != text


def test_cut_offs_and_marks(tmp_path):
    text = "<s> b a </s> c <unk>\nc a b b d\n"
    data = prepared(tmp_path, text, "vocab.max_size=4", "split.valid=0", "split.test=0")
    assert list(vocabulary(data).items()) == [("</s>", 2), ("<unk>", 6), ("b", 3), ("a", 2)]
    assert records(data, "train") == ["<unk> b a <unk> <unk> <unk>", "<unk> a b b <unk>"]


@pytest.mark.slow
@pytest.mark.parametrize("count_on", ["train", "all"])
def test_held_out_text_reaches_training_only_through_membership(tmp_path, count_on):
    text = made_up_text(300) + "rare\n"
    members = [word for word, count in Counter(text.split()).most_common() if count >= 2]
    # Both make `rare`, `new` and `fresh` members under count_on=all, with very different counts and order.
    one = " ".join(members) + " rare new new fresh fresh\n"
    other = "fresh " * 900 + "\n" + " ".join(members[::-1][:30] * 50) + "\nnew new new rare rare\n"
    seen = []
    for name, held_out in {"one": one, "other": other}.items():
        data = prepared(tmp_path / name, text, f"vocab.count_on={count_on}", valid=held_out, test=members[-1])
        train(data, tmp_path / name / "run").ok()
        stored = [(data / file).read_bytes() for file in ("vocabulary.parquet", "train-00000.parquet")]
        seen.append((stored, rows(tmp_path / name / "run", "loss")))
        assert vocabulary(data).get("new") == (0 if count_on == "all" else None)
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("content", "overrides", "words"),
    [
        (b"", [], ["empty", "text.txt"]),
        (b"\n  \n", [], ["empty"]),
        (b"fine\ncaf\xe9\n", [], ["text.txt", "line 2", "encoding="]),
        (b"a a\n", ["encoding=utf-9"], ["encoding=utf-9"]),
        (b"a a\n", ["vocab.mincount=1"], ["vocab.min_count"]),
        (b"a a\n", ["split.valid=0.5", "split.test=0.5"], ["nothing to train on"]),
        (b"a a\n", ["split.valid=0.99", "split.test=0"], ["held out"]),
        (gzip.compress(b"a a\n", mtime=0), [], ["gzip", ".gz"]),
        (b"a b\n", ["split.valid=0", "split.test=0"], ["vocab.min_count"]),
        (b"a a\n", ["--valid", "absent.txt"], ["absent.txt", "does not exist"]),
        (b"a a\n", ["absent.txt"], ["absent.txt", "does not exist"]),
    ],
)
def test_bad_input_gets_one_line_and_no_output(tmp_path, content, overrides, words):
    (tmp_path / "text.txt").write_bytes(content)
    distlm("prepare", tmp_path / "text.txt", "--out", tmp_path / "data", *overrides).refused(*words)
    assert not (tmp_path / "data").exists()


def test_prepared_data_is_never_replaced_by_other_data(tmp_path):
    data = prepared(tmp_path, made_up_text(100))
    before = files(data)
    assert files(prepared(tmp_path, made_up_text(100))) == before
    distlm("prepare", tmp_path / "train.txt", "--out", data, "vocab.min_count=9").refused("already holds")
    assert files(data) == before


def test_a_path_that_looks_like_a_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "year=2003 é.txt").write_text(made_up_text(100))
    distlm("prepare", "year=2003 é.txt", "--out", "a=b").ok()
    assert records(tmp_path / "a=b", "train")


def test_a_held_out_file_cannot_also_be_trained_on(tmp_path):
    (tmp_path / "text").write_text(made_up_text(10))
    held_out = ["--valid", f"{tmp_path}/./text"]
    distlm("prepare", tmp_path / "text", *held_out, "--out", tmp_path / "data").refused("both", "--valid")


def test_a_folder_may_hold_the_held_out_text_and_the_output(tmp_path):
    for name, text in {"a.txt": "a a", "valid.txt": "a b", "README.md": "c"}.items():
        (tmp_path / name).write_text(text)
    command = ["prepare", tmp_path, tmp_path / "a.txt", "--valid", tmp_path / "valid.txt", "split.test=0"]
    for _ in range(2):
        assert "README.md" in distlm(*command, "--out", tmp_path / "data").ok().err
        assert [records(tmp_path / "data", split) for split in ("train", "valid")] == [["a a"], ["a <unk>"]]


def test_a_users_own_file_is_never_replaced(tmp_path):
    pq.write_table(pa.table({"text": ["a a"]}), tmp_path / "train-00000.parquet")
    before = files(tmp_path)
    distlm("prepare", tmp_path, "--out", tmp_path).refused("train-00000.parquet", "another --out")
    assert files(tmp_path) == before
