import bz2
import gzip
import lzma
import math
import re

import numpy as np
import pyarrow as pa
import pytest

from distlm.data.dataset import Dataset
from distlm.data.examples import Examples
from distlm.data.readers import spans
from distlm.scoring.loading import open_model
from distlm.store.folder import Folder

from support import assert_normalised, distlm, log_probs, made_up_text, ngram, perplexity, records

# As SRILM writes them, and pruned: "a é" is there only inside "<s> a é".
PRUNED = """
\\data\\
ngram 1=5
ngram 2=6
ngram 3=2

\\1-grams:
-0.7\t</s>
-99\t<s>\t-0.3
-1.1\t<unk>
-0.5\ta\t-0.2
-0.6\té\t-0.1

\\2-grams:
-0.2\t<s> a\t-0.4
-0.3\ta a\t0.1
-0.4\té </s>
-0.5\té é
-0.6\t<s> é
-0.7\t<unk> a

\\3-grams:
-0.15\t<s> a é
-0.25\ta a a

\\end\\
"""

SPHINX_PREAMBLE = (
    "The data start at \\data\\\nngram 1=nr\n\n\\1-grams:\np_1 wd_1 bo_wt_1\n\nand stop at \\end\\\n"
)


def exported(model, file):
    distlm("export", model, "--format", "arpa", "--out", file).ok()
    return file


def kenlm_scores(file, lines):
    model = pytest.importorskip("kenlm").Model(str(file))
    return [each[0] * math.log(10) for line in lines for each in model.full_scores(line)]


@pytest.mark.parametrize("smoothing", ["kneser_ney", "katz", "additive"])
def test_kenlm_and_our_reader_give_our_scores(data, tmp_path, smoothing, monkeypatch):
    monkeypatch.setattr("distlm.ngram.arpa._CHUNK_LINES", 700)
    monkeypatch.setattr(spans, "BATCH_BYTES", 5000)
    model = ngram(data, tmp_path / "model", f"smoothing={smoothing}")
    file, expected = exported(model, tmp_path / "model.arpa"), log_probs(model, data)
    assert log_probs(file, data) == pytest.approx(expected, abs=1e-4)
    assert kenlm_scores(file, records(data, "test")) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "order"), [("gz", 1), ("bz2", 2), ("xz", 3), ("ZST", 30)])
def test_compressed_and_of_any_order(data, tmp_path, suffix, order):
    model = ngram(data, tmp_path / "model", f"order={order}")
    file = exported(model, tmp_path / f"model.arpa.{suffix}")
    assert perplexity(file, data) == pytest.approx(perplexity(model, data), rel=1e-5)


@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: text.replace("<unk>", "<UNK>").encode(),
        lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
        lambda text: ("made by hand\n" + text.replace("\t", "  ").replace("1=", "1 =  ")).strip().encode(),
        lambda text: (SPHINX_PREAMBLE + re.sub(r"(\d)\t", r"\1 ", text)).encode(),
        lambda text: text.replace(" a", "\ta").replace("\n", "\r").encode(),
        lambda text: b"caf\xe9 corpus\n" + text.replace("-99", "-inf").replace("\t0.1", "\t+1E-1").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    ],
)
def test_a_pruned_file_scores_text_as_kenlm_does(tmp_path, saved):
    random = np.random.RandomState(0)
    lines = [" ".join(random.choice(["a", "a", "é", "z,"], random.randint(1, 6))) for _ in range(60)]
    for name, content in {
        "clean": PRUNED.encode(),
        "saved": saved(PRUNED),
        "text": "\n".join(lines).encode(),
    }.items():
        (tmp_path / name).write_bytes(content)
    expected = math.exp(-np.mean(kenlm_scores(tmp_path / "clean", lines)))
    assert perplexity(tmp_path / "saved", tmp_path / "text") == pytest.approx(expected, rel=1e-5)


def test_another_vocabulary_is_pooled_and_shared_out(data, unbroken, tmp_path):
    (tmp_path / "text").write_text(
        made_up_text(300, seed=5, words=200).replace("w2 ", "").replace("w5", "v5")
    )
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "theirs", "vocab.min_count=3").ok()
    file = exported(ngram(tmp_path / "theirs", tmp_path / "model", "order=3"), tmp_path / "arpa")
    assert "lacks" in distlm("eval", file, data).ok().err
    assert_normalised(file, data)

    dataset = Dataset(Folder(data))
    theirs, ours = open_model(Folder(file)), open_model(Folder(file), dataset)
    ids = np.array(
        [0, *(theirs.vocabulary.ids.get(word, 1) for word in ours.vocabulary.words[1:].to_pylist())]
    )
    examples = dataset.split("test", 3).sample(500)
    renamed = Examples(np.append(ids, len(theirs.vocabulary))[examples.contexts], ids[examples.targets])
    shared = renamed.targets != 1
    assert 0 < shared.sum() < examples.size
    assert ours.log_probs(examples)[shared] == pytest.approx(theirs.log_probs(renamed)[shared])

    distlm("mix", unbroken, file, "--fit", data, "--out", tmp_path / "mixed").ok()
    file.unlink()
    assert_normalised(tmp_path / "mixed", data)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("\\end\\", "", ["cut short"]),
        ("\\data\\", "", ["not a model", "ARPA file"]),
        ("ngram 2=6", "ngram 2=7", ["declares 7 2-grams and has 6"]),
        ("-0.3\ta a\t0.1", "-0.3\ta", ["line 16", "not a 2-gram"]),
        ("-0.3\ta a", "nan\ta a", ["line 16", "probability"]),
        ("-0.3\ta a", "-0,3\ta a", ["line 16", "-0,3"]),
        ("-0.3\ta a", "0.3\ta a", ["line 16", "probability"]),
        ("-0.6\té\t-0.1", "-0.6\té 12", ["line 12", "é 12"]),
        ("-0.6\té\t-0.1", "-0.6\té x", ["line 12", "é x"]),
        ("ngram 2=6", "ngram 2=5", ["line 20", "<unk> a", "ngram 2=5"]),
        ("ngram 3=2", "ngram 3=2\nngram 999999999999=0", ["orders go from 1 to 256"]),
        ("\n\\data", "iARPA\n\n\\data", ["iARPA", "compile-lm"]),
        ("\n\\data", "qARPA 3 256 256 256\n\n\\data", ["qARPA", "compile-lm"]),
        ("\n\\data", "SRILM_BINARY_NGRAM_002\n", ["SRILM's binary"]),
        ("a a a", "a q a", ["line 24", "'q'", "unigram"]),
        ("a a a", "é a a", ["line 24", "context 'é a'"]),
        ("-0.7\t</s>", "-0.7\tend", ["no </s>"]),
        ("\n\\data", "mmap lm http\0", ["KenLM's binary"]),
    ],
)
def test_a_broken_file_gets_one_line(data, tmp_path, old, new, words):
    (tmp_path / "file").write_text(PRUNED.replace(old, new))
    distlm("eval", tmp_path / "file", data).refused(*words)


@pytest.mark.slow
def test_other_mistakes(data, unbroken, tmp_path, monkeypatch):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(PRUNED.encode())[:-20])
    distlm("eval", tmp_path / "cut.gz", data).refused("cut short")
    (tmp_path / "closed").write_text(PRUNED.replace("<unk>", "c"))
    (tmp_path / "text").write_text("a c\n")
    assert "no <unk>" in distlm("eval", tmp_path / "closed", tmp_path / "text").ok().err
    monkeypatch.setattr("distlm.ngram.arpa.available_bytes", lambda: 100)
    distlm("eval", tmp_path / "closed", data).refused("13 n-grams", "prune")

    options = ["--format", "arpa", "--out", tmp_path / "out"]
    distlm("export", unbroken, *options).refused("neural family")
    for smoothing in ("classes", "interpolated"):
        distlm("export", ngram(data, tmp_path / smoothing, f"smoothing={smoothing}"), *options).refused(
            smoothing
        )
    assert not (tmp_path / "out").exists()
    distlm("export", tmp_path / "classes", *options[:-1], tmp_path / "closed").refused("exists")
