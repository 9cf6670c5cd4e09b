"""Stores one of everything, for later releases to open. Run it when a release changes a stored format:

    PYTHONPATH=tests python tests/formats/record.py

It writes a folder named for the version, which must never change afterwards.
"""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import tokenizers

import distlm as package

from rules import batch_order, tokens
from support import checkpoints, distlm, ngram, perplexity, rows

HERE = Path(__file__).parent
TEXT = HERE / "text.txt"
SENTENCES = ["The ferry waits in the harbour.", "A puffin doesn't like the café", "lamp the of"]
SENTENCES += ["The gull ' s <b>lamp</b> . . . . . \u200ewaits <UNK> do n't"]
PAUSE = "train.max_steps=20"
TINY = [
    *("model=default", "model.order=3", "model.features=4", "model.hidden=5", "train.batch_size=32"),
    *("train.epochs=3", "train.log_every=5", "parallel.vocab=1", "parallel.data=1", "parallel.threads=1"),
    "tracking.enabled=false",
]
FAR = ["model.order=12", "model.window=2", "model.cross_records=true", "model.tied=true"]
FAR += ["softmax=sampled", "softmax.samples=8"]
RUNS = {
    "exact": ["model.direct=true", "softmax.normalizer_penalty=0.3", "optimizer.lr=0.03"],
    "sampled": ["softmax=sampled", "softmax.samples=8", "train.init_features=vectors.txt"],
    "tree": [
        *("softmax=tree", "optimizer=sgd", "model.tied=true", "model.layers=2", "model.nonnegative=true"),
        *("model.subwords=true", "model.buckets=1024"),
    ],
    "long": [*FAR, "model.encoder=long", "train.span=4", "softmax.context_words=4"],
    "deep": [
        *(*FAR, "model.encoder=deep", "model.layers=2", "model.induction=2", "model.ngram_rows=64"),
        *("optimizer=muon", "softmax.block=16", "train.late_rows=true", "train.streams=2"),
        "train.join_records=0.5",
    ],
    "fast": ["model.fast=true", "model.order=5", "model.ngram_rows=64", "softmax.normalizer_penalty=1"],
    "weighted": ["train.weights=[1,3]"],
}
DATA = {"weighted": ["words", "more"]}


def record_data():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(TEXT)], vocab_size=300, show_progress=False)
    tokenizer.save("subwords.json")
    splits = ["split.valid=0.15", "split.test=0.15"]
    distlm("prepare", TEXT, "--out", "words", "tokenizer.lowercase=true", *splits).ok()
    distlm("prepare", TEXT, "--out", "subwords", "tokenizer=hf", "tokenizer.path=subwords.json", *splits).ok()
    os.remove("subwords.json")
    Path("more.txt").write_text("\n".join(TEXT.read_text().splitlines()[:40]))
    distlm("prepare", "more.txt", "--out", "more", "vocab.source=words", "split.valid=0", "split.test=0").ok()
    os.remove("more.txt")


def keep_last_checkpoint(run):
    for older in checkpoints(run)[:-1]:
        shutil.rmtree(older)


def record_training():
    """Paused runs, and the losses of the same runs unbroken."""
    Path("vectors.txt").write_text("ferry 0.1 0.2 -0.3 0.4\ngull -0.2 0.1 0.0 0.3\n")
    found = {}
    for name, own in RUNS.items():
        run, data = f"training/{name}", DATA.get(name, ["words"])
        distlm("train", *data, "--run", run, *TINY, *own, PAUSE, "parallel.vocab=2").ok()
        distlm("train", *data, "--run", "unbroken", *TINY, *own).ok()
        found[run] = {
            "data": data,
            "settings": [*TINY, *own],
            **{key: dict(rows("unbroken", key)) for key in ("loss", "valid_perplexity")},
        }
        shutil.rmtree("unbroken")
        keep_last_checkpoint(run)
    return found


def record_sweep():
    """Of one point, which finishes."""
    distlm("train", "-m", "words", "--run", "sweep", *TINY, "seed=range(1)").ok()
    for report in [*Path("sweep").glob("curves*"), *Path("sweep").glob("report.*")]:
        report.unlink()
    keep_last_checkpoint("sweep/seed=0")
    config = Path("sweep/seed=0/config.yaml")
    config.write_text(
        re.sub(r"(?m)^(run|  uri): .*", r"\1: null", config.read_text())
    )  # this machine's paths
    return [*TINY, "seed=range(1)"]


def record_models():
    for smoothing in ("kneser_ney", "interpolated", "classes", "katz", "additive"):
        ngram("words", f"trained/{smoothing}", f"smoothing={smoothing}", "order=3", "classes=6")
    ngram("subwords", "trained/subwords", "order=2")
    distlm("export", "training/exact", "--out", "trained/network").ok()
    distlm("export", "training/fast", "--out", "trained/fast").ok()
    distlm("export", "trained/subwords", "--format", "arpa", "--out", "subwords.arpa").ok()
    for name, parts, weights in (
        ("mixture", ["trained/network", "trained/additive"], "binned"),
        ("mixed_arpa", ["trained/additive", "subwords.arpa"], "fitted"),
    ):
        distlm("mix", *parts, "--fit", "words", "--out", f"trained/{name}", "--weights", weights).ok()
    os.remove("subwords.arpa")
    cached = ["training/long", "trained/additive", "--cache", 20]
    distlm("mix", *cached, "--fit", "words", "--out", "trained/cached").ok()
    distlm("export", "trained/network", "--format", "mlflow", "--out", "served").ok()
    return {
        str(model): {
            "data": (data := "subwords" if model.name == "subwords" else "words"),
            "perplexity": perplexity(model, data),
            "scores": package.load(model).score_batch(SENTENCES),
        }
        for model in sorted(Path().glob("train*/*"))
    }


def record_rescoring():
    """Tuned weights, and the error rates that they give."""
    lists, references = [], []
    for number, line in enumerate(TEXT.read_text().splitlines()[:20]):
        lists += [
            f"{number} ||| {' '.join(line.split()[::-1])} ||| ||| -1",
            f"{number} ||| {line} ||| ||| -2",
        ]
        references.append(line)
    Path("lists.nbest").write_text("\n".join(lists) + "\n")
    Path("references.txt").write_text("\n".join(references) + "\n")
    command = ["rescore", "trained/kneser_ney", "lists.nbest", "--references", "references.txt"]
    return distlm(*command, "--tune", "--save-weights", "weights.json", "--json").json()


def main():
    folder = HERE / package.__version__
    folder.mkdir()
    with contextlib.chdir(folder), patch("socket.gethostname", lambda: "node"):
        record_data()
        recorded = {"sentences": SENTENCES, "runs": record_training(), "models": record_models()}
        recorded |= {"sweep": record_sweep(), "tokens": tokens(), "order": batch_order()}
        recorded["rescoring"] = record_rescoring()
    # Runs note where they ran, in files that have no checksum.
    for file in folder.rglob("*.json"):
        text = re.sub(r'"sqlite:[^"]*"', "null", file.read_text().replace(f"{folder}/", ""))
        file.write_text(re.sub(r'node": "[^"]*"', 'node": "node"', text))
    (folder / "recorded.json").write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
