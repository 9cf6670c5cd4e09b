"""`make bench-ngram` prints the n-gram figures for docs/performance.md. It needs an idle machine.

With NOVELS set to the large corpus as prepared data, it also counts a quarter of that and all of it, beside
KenLM's lmplz if that is on the path.
"""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import distlm as package
from distlm.data.dataset import Dataset
from distlm.data.tokens import string_buffers
from distlm.store.folder import Folder

from support import DISTLM, distlm, manifest, measured, shared_data


def report(name, command, made):
    _, seconds, peak, _ = measured(command)
    size = sum(each.stat().st_size for each in ([made] if made.is_file() else made.iterdir()))
    print(f"{name}: {seconds:.1f} s, {peak:.0f} MiB, and the model has {size / 2**20:,.0f} MiB")


def test_brown(tmp_path):
    distlm("prepare", shared_data("brown-nltk.zip"), "--out", tmp_path / "data", "--corpus", "brown").ok()
    report("\nBrown", [*DISTLM, "ngram", tmp_path / "data", "--out", tmp_path / "model"], tmp_path / "model")


def write_text(data, file, share):
    """Write a share of the training split. lmplz refuses <unk>, so that gets another spelling."""
    words = [f"{word} " for word in data.vocabulary().words.to_pylist()]
    words, split = pa.array(["\n", "UNKNOWN ", *words[2:]], pa.large_string()), data.split("train", 2)
    with file.open("wb") as out:
        for _, examples in zip(range(int(share * len(split.block_sizes))), split, strict=False):
            out.write(string_buffers(pc.take(words, np.asarray(examples.targets)))[0])
        out.write(b"the\n")


@pytest.mark.skipif("NOVELS" not in os.environ, reason="NOVELS does not name the prepared novels")
@pytest.mark.parametrize("share", [0.25, 1])
def test_the_novels(tmp_path, share):
    text, data, model = tmp_path / "text", tmp_path / "data", tmp_path / "model"
    write_text(Dataset(Folder(Path(os.environ["NOVELS"]))), text, share)
    whole = ["tokenizer=whitespace", "vocab.min_count=1", "split.valid=0", "split.test=0", "workers=1"]
    distlm("prepare", text, "--out", data, *whole).ok()
    print(f"\n{manifest(data)['splits']['train']['tokens']:,} tokens")
    for settings in (["workers=1"], ["workers=2"], ["workers=2", "prune=[0,0,1]"]):
        report(" ".join(settings), [*DISTLM, "ngram", data, "--out", model, *settings], model)
        started = time.perf_counter()
        package.load(model).score("the end")
        print(f"  it opens in {time.perf_counter() - started:.2f} s")
        shutil.rmtree(model)
    for limits in (["0"], ["0", "0", "1"]) if shutil.which("lmplz") else ():
        command = ["lmplz", "-o", 5, "-S", "1G", "-T", tmp_path, "--text", text, "--arpa", tmp_path / "arpa"]
        report(
            f"lmplz --prune {' '.join(limits)}",
            [*command, "--discount_fallback", "--prune", *limits],
            tmp_path / "arpa",
        )
        (tmp_path / "arpa").unlink()
