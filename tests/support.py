"""Helpers that the tests share."""

import io
import json
import os
import re
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch

from distlm.cli import main
from distlm.config import schema
from distlm.config.compose import Settings
from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.data.examples import Examples, Reach, chunks_of_records
from distlm.model.softmax import OUTPUT_LAYERS
from distlm.model.stored import StoredNetwork
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh, Traffic, WorkerContext
from distlm.scoring.loading import open_model
from distlm.step.on_torch import TorchBackEnd
from distlm.step.step import Step
from distlm.store.folder import Folder
from distlm.studies.baselines import PlainNetwork

ROOT = Path(__file__).parents[1]
DISTLM = [sys.executable, "-m", "distlm"]
SMALL = [
    "model=default",
    "model.order=3",
    "model.features=8",
    "model.hidden=12",
    "model.direct=true",
    "model.dropout=0.2",
    "optimizer.lr=0.01",
    "train.batch_size=101",
    "train.epochs=2",
    "train.log_every=1",
    "parallel.vocab=1",
    "parallel.data=1",
    "parallel.threads=1",
    "tracking.enabled=false",
]
LONG = [
    "model.encoder=long",
    "model.order=25",
    "model.direct=false",
    "model.tied=true",
    "model.cross_records=true",
    "train.span=8",
]
LATE = [
    *LONG,
    "model.encoder=deep",
    "model.layers=2",
    "model.ngram_rows=500",
    "optimizer=muon",
    "softmax=sampled",
    "softmax.samples=20",
    "train.late_rows=true",
    "train.streams=3",
]
SCHEMAS = [
    getattr(schema, f"{command.title()}Config")
    for command in "prepare train bench plan eval score rescore complete neighbors ngram sync".split()  # noqa: SIM905
]
_MESHES = {}
ENDLESS = ["train.epochs=10000", "train.patience=null"]


def shared_data(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the corpus {path} is not here")
    return path


@cache
def made_up_text(records, seed=0, words=120):
    """Lines with Zipf's law, in which a word often follows from the one before."""
    random = np.random.RandomState(seed)
    frequencies = 1 / np.arange(1, words + 1)
    lines = []
    for _ in range(records):
        line = random.choice(words, random.randint(1, 20), p=frequencies / frequencies.sum())
        for place in range(1, len(line)):
            if random.rand() < 0.6:
                line[place] = (7 * line[place - 1] + 3) % words
        lines.append(" ".join(f"w{word}" for word in line))
    return "\n".join(lines) + "\n"


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def lines(self):
        return self.ok().out.split("\n")[:-1]

    def json_lines(self):
        return [json.loads(line) for line in self.lines()]

    def refused(self, *words):
        """A user's mistake: exit code 2, and one line that has all of `words`."""
        assert (self.code, self.out) == (2, ""), self.err
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        for word in words:
            assert str(word) in line


def distlm(*arguments):
    """Run a command in this process."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    return Result(ending.value.code, out.getvalue(), err.getvalue())


def train(data, run, *overrides):
    return distlm("train", data, "--run", run, *SMALL, *overrides)


class Command:
    """A command in a process group of its own, whose descendants can be found even once orphaned."""

    def __init__(self, *arguments, prefix=(), env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*prefix, *DISTLM, *map(str, arguments)],
            env={**(env or os.environ), "DISTLM_TEST_MARK": self._mark, "SPT_NOENV": "1"},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.descendants():
            process.kill()
        self.process.__exit__(*exception)

    def finish(self):
        out, err = self.process.communicate(timeout=180)
        return Result(self.process.returncode, out, err)

    def descendants(self):
        processes = psutil.process_iter(["environ"])
        return [
            each for each in processes if (each.info["environ"] or {}).get("DISTLM_TEST_MARK") == self._mark
        ]


def measured(command, sign=lambda: False):
    """Its output, its seconds, the peak MiB of its largest process, and the seconds until `sign()`."""
    started, peak, signed = time.perf_counter(), 0, None
    with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                for each in (process, *process.children(recursive=True)):
                    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{each.pid}/status").read_text())
                    peak = max(peak, int(found[1]) if found else 0)
            signed = signed or (sign() and time.perf_counter() - started)
            time.sleep(0.2)
        assert process.returncode == 0
        return process.stdout.read(), time.perf_counter() - started, peak / 1024, signed


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def rows(run, key):
    path = Path(run, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(row["step"], row[key]) for row in map(json.loads, lines) if key in row]


def status(run):
    return distlm("status", run, "--json").json()


def checkpoints(run):
    """Oldest first."""
    return sorted(path.parent for path in Path(run).glob("checkpoints/*/manifest.json"))


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def vocabulary(data):
    return dict(zip(*pq.read_table(data / "vocabulary.parquet").to_pydict().values(), strict=True))


def records(data, split):
    """Read with nothing but the documented format."""
    words = list(vocabulary(data))
    shards = manifest(data)["splits"][split]["shards"]
    ids = [token for shard in shards for token in pq.read_table(data / shard["file"])["token"].to_pylist()]
    return [record.strip() for record in " ".join(words[token] for token in ids).split("</s>")[:-1]]


def tensors(model):
    """A model folder's tensor files, by name."""
    return {path.name: path.read_bytes() for path in Path(model).rglob("*.safetensors")}


def ngram(data, out, *overrides):
    distlm("ngram", data, "--out", out, *overrides).ok()
    return out


def perplexity(model, source, *options):
    return distlm("eval", model, source, "--json", *options).json()["perplexity"]


def log_probs(model, data, split="test"):
    """Of every token of a split."""
    dataset = Dataset(Folder(data))
    opened = open_model(Folder(model), dataset)
    return np.concatenate([opened.log_probs(each) for each in dataset.split(split, opened.reach)])


def assert_normalised(model, data):
    """In contexts from the training text, and in random ones."""
    dataset = Dataset(Folder(data))
    opened, size = open_model(Folder(model), dataset), dataset.vocab_size
    noise = np.append(np.random.RandomState(0).randint(size, size=60), 0)
    seen, unseen = (
        dataset.split("train", opened.order).sample(100),
        next(chunks_of_records(noise, size, Reach(opened.order))),
    )
    contexts = np.concatenate([seen.contexts, unseen.contexts])
    found = opened.log_probs(Examples(contexts.repeat(size, 0), np.tile(np.arange(size), len(contexts))))
    assert found.min() > -100
    assert np.exp(found).reshape(-1, size).sum(1) == pytest.approx(1, abs=1e-5)


def example_plugin(folder):
    """Save the manual's encoder as its page says, and return the environment in which distlm finds it."""
    code = (ROOT / "docs/architecture.md").read_text().split("```python\n")[1].split("```")[0]
    (folder / "residual.py").write_text(code)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "DISTLM_PLUGINS": "residual"}


def like_the_default(*overrides):
    """Return the settings of a small network with every part of the default model."""
    network = (
        "encoder=deep order=13 window=2 induction=2 layers=2 tied=true features=8 hidden=8 ngram_rows=999"
    )
    softmax = "name=sampled samples=32 block=64 context_words=12 normalizer_penalty=0.3"
    words = [*(f"model.{each}" for each in network.split()), *(f"softmax.{each}" for each in softmax.split())]
    words += [
        "model.direct=false",
        "model.dropout=0.1",
        "train.batch_size=256",
        "train.span=8",
        *" ".join(overrides).split(),
    ]
    return list({word.partition("=")[0]: word for word in words}.values())


def train_config(*overrides):
    return Settings(TrainConfig, overrides).load()


def plain_network(config, features, hidden, output):
    """The whole network, from a feature table, hidden weights by name, and output rows in order of word."""
    network = PlainNetwork(config, len(output)).to(output.dtype)
    weights = {"features.weight": features, "output.weight": output[:, :-1], "output.bias": output[:, -1]}
    network.load_state_dict(weights | hidden)
    return network


def stored_network(model):
    stored = StoredNetwork.find(Folder(model))
    size = stored.vocab_size
    shapes = PlainNetwork(stored.config, size)
    hidden = {
        name: stored.read(name, *each.shape) for name, each in shapes.named_parameters() if "hidden" in name
    }
    output = stored.read("output", size, shapes.hidden.width + 1)
    by_word = stored.read("output.words", size, dtype=torch.int64).argsort()
    features = stored.read("features", size + 1, stored.config.features)
    return plain_network(stored.config, features, hidden, output[by_word])


class DictRendezvous(dict):
    set = dict.__setitem__


def torch_step(shard, capture=None, fuse=lambda function: function):
    """By default nothing is compiled, even on a GPU, because that takes a minute."""
    return Step(shard, TorchBackEnd(shard, capture, fuse))


def take_step(step, rate, batch):
    return step.run(step.plan(rate.step, batch.take(step._shard.share)), rate)


def whole_tables(shards):
    """Join the workers' rows of every parameter, with the output rows in order of word id."""
    tables = {}
    for shard in shards:
        for each in shard.parameters:
            shape = each.ownership.total, *each.value.shape[1:]
            table = tables.setdefault(each.name, each.value.new_full(shape, torch.nan))
            rows = shard.order.words_of(each.rows) if each.name == "output" else list(each.rows)
            table[rows] = each.read(slice(None))
    return tables


def on_mesh(vocab, data, work, config=None):
    """Run `work(mesh)` in a thread for each worker, joined by real gloo.

    Connecting takes longer than most tests do, so a mesh serves again unless its work has failed.
    """
    layout, rendezvous = Layout(vocab, data), DictRendezvous()
    if config:
        layout = OUTPUT_LAYERS[config.softmax.name].training_layout(layout)

    meshes = _MESHES.pop(layout, {})

    def run(rank):
        with suppress(AttributeError, OSError):  # gloo's threads spin on a lock if they preempt its holder.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        mesh = meshes[rank] = meshes.get(rank) or Mesh.connect(WorkerContext(layout, rank, rendezvous))
        for axis in (mesh.vocab, mesh.data, mesh.data.for_indices):
            axis.traffic = Traffic()
        return work(mesh)

    with ThreadPoolExecutor(layout.workers) as threads:
        results = [threads.submit(run, rank) for rank in range(layout.workers)]
        for result in as_completed(results):  # The first error is the cause of any others.
            result.result()
    _MESHES[layout] = meshes
    return [result.result() for result in results]


LABELS = ["", " ", *"abcdefghijklmnopqrstuvwxyz0123456789'"]


def emissions(text, seed, noise=1.6):
    """Made-up log probabilities of `LABELS`, as a poor acoustic model might give them for the text."""
    frames = [label for each in text for label in (LABELS.index(each), 0)]
    logits = noise * np.random.RandomState(seed).randn(len(frames), len(LABELS))
    logits[np.arange(len(frames)), frames] += 9
    return torch.tensor(logits, dtype=torch.float32).log_softmax(1).numpy()
