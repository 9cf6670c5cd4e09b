"""`make bench-ngram` prints the n-gram figures for docs/performance.md. It needs an idle machine."""

import statistics
import time

import pytest

from distlm.corpus.dataset import Dataset
from distlm.scoring.loading import open_model
from distlm.scoring.perplexity import evaluate
from distlm.store.folder import Folder

from support import DISTLM, distlm, measured, shared_data

EVERY_WORD = ["tokenizer=whitespace", "vocab.count_on=all", "vocab.min_count=1"]
CORPORA = {
    "brown-nltk.zip": ["--corpus", "brown"],
    "europarl": [*EVERY_WORD, "split.valid=0.01", "split.test=0.01"],
}


@pytest.mark.parametrize("corpus", CORPORA)
def test_the_kneser_ney_5_gram(corpus, tmp_path):
    distlm("prepare", shared_data(corpus), "--out", tmp_path / "data", *CORPORA[corpus]).ok()
    data, repeats = Dataset(Folder(tmp_path / "data")), []
    for out in (tmp_path / name for name in "abc"):
        _, seconds, peak, _ = measured([*DISTLM, "ngram", tmp_path / "data", "--out", out])
        model, started = open_model(Folder(out)), time.perf_counter()
        tokens = evaluate(model, data.split("test", model.order)).tokens
        repeats.append((seconds, peak, tokens / (time.perf_counter() - started)))
    seconds, peak, rate = map(statistics.median, zip(*repeats, strict=True))
    print(f"\n{corpus}: {seconds:.1f} s, {peak:.0f} MiB, and {rate:,.0f} tokens/s in scoring")
