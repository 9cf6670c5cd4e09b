"""The corpora and the models that figures share. They are kept in .figures/ until training changes.

CORPORA names a folder with the public corpora that docs/performance.md lists.
"""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from distlm.data.dataset import Dataset

from page import ONE_CORE, training_key
from support import ROOT, distlm

BOOKS = ["record=paragraph", "encoding=latin-1", "tokenizer.lowercase=true"]
HELD_OUT = {"valid": ("AMRNT10.TXT", "OPION11.TXT"), "test": ("DROOD10.TXT", "SCARR10.TXT")}


def kept(name):
    (folder := ROOT / ".figures" / training_key()).mkdir(parents=True, exist_ok=True)
    return folder / name


def public(name):
    if not (path := Path(os.environ.get("CORPORA", "CORPORA"), name)).exists():
        pytest.skip(f"needs {path}")
    return path.resolve()


def prepared(name, *arguments):
    if not (kept(name) / "manifest.json").exists():
        distlm("prepare", *arguments, "--out", kept(name)).ok()
    return kept(name)


def trained(name, data, *settings):
    distlm("train", data, "--run", kept(name), *settings).ok()
    return kept(name)


def standard(name):
    return prepared(name, "--corpus", name, public("brown.zip" if name == "brown" else name))


def in_splits(name, split_of):
    """Link a corpus's books into folders that are named for their splits."""
    for number, book in enumerate(sorted(public(name).iterdir())):
        link = kept(f"{name}-text") / split_of(number, book.name) / book.name
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(book)
    return kept(f"{name}-text")


def novels(words=20_000):
    text = in_splits("novels", lambda _, name: next((at for at in HELD_OUT if name in HELD_OUT[at]), "train"))
    return prepared(f"novels-{words}", text, *BOOKS, f"vocab.max_size={words}", "split.keep_copies=true")


def books():
    text = in_splits("books", lambda number, _: {150: "valid", 350: "test"}.get(number % 400, "train"))
    return prepared("books", text, *BOOKS, "vocab.max_size=50000")


def novels_as_tokens(split):
    """Return a file of the records as tokens. lmplz reserves <unk>, so another word stands for it."""
    if not (file := kept(f"novels-{split}.txt")).exists():
        data = Dataset.at([novels()])
        words = np.array(
            ["\n", "UNK ", *(f"{word} " for word in data.vocabulary().words[2:].to_pylist())], object
        )
        with (draft := file.with_suffix(".draft")).open("w") as out:
            out.writelines(
                "".join(words[ids]).replace(" \n", "\n") for ids, _ in data.split(split, 2).records()
            )
        draft.rename(file)
    return file


def lmplz(text, arpa):
    """Return KenLM's command for a 5-gram."""
    if not shutil.which("lmplz"):
        pytest.skip("needs lmplz on the path, which .ci/build-lmplz builds")
    return ["lmplz", "-o", "5", "-S", "1G", "--discount_fallback", "--text", text, "--arpa", arpa]


def kenlm_of(text):
    import kenlm

    if not (arpa := text.with_suffix(".arpa")).exists():
        subprocess.run(lmplz(text, draft := text.with_suffix(".draft")), check=True, capture_output=True)
        draft.rename(arpa)
    return kenlm.Model(str(arpa))


def filter_of(text):
    data = prepared(f"{text.stem}-data", text, "split.test=0", "split.valid=0.02")
    return trained(f"{text.stem}-filter", data, "recipe=fast", *ONE_CORE)


def five_gram(data):
    if not (model := kept(f"{data.name}-kn5") / "manifest.json").exists():
        distlm("ngram", data, "--out", model.parent).ok()
    return model.parent
