"""What stored things rely on and do not store: how text is tokenised, and the order of a large corpus."""

import hashlib
import itertools
import tempfile

import numpy as np

from distlm.data.batches import Batches
from distlm.data.examples import Reach
from distlm.data.shards import Shard, Split, write_shard
from distlm.data.tokenizers import Tokenizer
from distlm.data.tokens import as_records
from distlm.store.folder import Folder

AWKWARD = (
    "Don\u2019t pay $1,200.50 (or \u0663\u0664) for a cafe\u0301-bar_stool... <unk> soft\u00adly\u00a0ΟΔΟΣ "
    "港の灯台へフェリー नाव आई! x² a\u200bb 🛳\ufe0f"
)


def tokens():
    found = {}
    for name, lowercase, fold_digits in itertools.product(("words", "whitespace"), *[(False, True)] * 2):
        split = Tokenizer(name, lowercase, fold_digits)(as_records([AWKWARD]))
        found[f"{name} {lowercase=} {fold_digits=}"] = " | ".join(split.words.take(split.indices).to_pylist())
    return found


def batch_order():
    """Two epochs over more blocks than one window holds."""
    ids, block = np.arange(2, 1202), 4
    with tempfile.TemporaryDirectory() as folder:
        write_shard(Folder(folder), "shard", ids, block)
        batches = Batches(
            Split([Shard(Folder(folder) / "shard", len(ids), block)], 1202, Reach(2)), 100, seed=7
        )
        targets = [batches[step].targets.tolist() for step in range(1, 25)]
    return hashlib.sha256(str(targets).encode()).hexdigest()
