"""`make check-hardware` trains and times distlm on a large machine, with no network and no Ray."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from distlm.data.batches import Batches
from distlm.data.examples import reach_of
from distlm.data.python_docs import paragraphs
from distlm.data.synthetic import zipf_dataset
from distlm.machine import local_cores
from distlm.model.encoders import new_encoder
from distlm.model.network import Size
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import Mesh
from distlm.runtime.local_group import LocalGroup
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.store.folder import Folder
from distlm.studies.probe import Probe
from distlm.training.worker import Worker

from support import distlm, perplexity, rows, tensors, torch_step, train_config

pytestmark = pytest.mark.hardware

WORDS, SECONDS = 50_000, 2
ALONE = ["parallel.vocab=1", "parallel.data=1", "tracking.enabled=false"]


def network(features, batch, *settings):
    """This is a network like that of `recipe=auto` for one pass over a large corpus."""
    sizes = f"model.features={features} model.hidden={features * 3 // 2} train.batch_size={batch}"
    rest = "model.order=65 softmax.context_words=64 model.dropout=0 train.word_dropout=0 train.epochs=10000"
    rest += " model.window=4 model.induction=0 model.ngram_rows=2000000"
    words = [*sizes.split(), *rest.split(), *settings]
    return train_config("recipe=long", *{word.partition("=")[0]: word for word in words}.values())


@pytest.fixture(scope="module")
def zipf(tmp_path_factory):
    return zipf_dataset(Folder(tmp_path_factory.mktemp("zipf")), WORDS)


def step_seconds(take_steps, warm_up=8):
    """`take_steps` takes a range of steps, and returns when they are done."""
    take_steps(range(1, warm_up + 1))
    started = time.perf_counter()
    take_steps(range(warm_up + 1, warm_up + 3))
    count = max(int(2 * SECONDS / (time.perf_counter() - started)), 2)
    started = time.perf_counter()
    take_steps(range(warm_up + 3, warm_up + 3 + count))
    return (time.perf_counter() - started) / count


def measured(config, data, threads):
    """Return a worker's tokens a second, and their share of the limit that its matrix product sets."""
    group = LocalGroup(Layout(threads=threads, device=config.device))
    group.build(partial(Probe, make=partial(Worker, config=config, data=data)))
    (seconds,) = group.call(lambda probe: step_seconds(probe.train, 30 if config.device == "cuda" else 1))
    ((product_rate, _),) = group.call(lambda probe: probe.product_rates(config.softmax.precision))
    rate = config.train.batch_size / seconds
    return rate, rate * Size(config, data.counts()).limiting_operations / product_rate


def plain_torch_rate(config, data):
    """Time the same network under `torch.compile` and autocast.

    It is spared all work on the host, since it repeats one batch, and has neither terms for the context
    words, nor n-gram rows, nor Muon.
    """
    size, samples = config.train.batch_size, config.softmax.samples
    batch = Batches(data.split("train", reach_of(config.model)), size, 0, span=config.train.span)[1]
    encoder = new_encoder(config.model).cuda()
    words, indices = encoder.read(batch.contexts, WORDS)
    drawn = np.random.RandomState(0).randint(WORDS, size=samples)
    words, targets, drawn, *indices = (
        torch.from_numpy(array).cuda() for array in (words, batch.targets, drawn, *indices)
    )
    table = torch.nn.Embedding(WORDS + 1, encoder.width, device="cuda")
    biases = torch.zeros(WORDS, device="cuda", requires_grad=True)
    optimizer = torch.optim.AdamW([*encoder.parameters(), table.weight, biases], fused=True)

    @torch.compile
    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            states = encoder(table(words).flatten(1), lambda name, values: values, *indices)
            own = (states * table(targets)).sum(1) + biases[targets]
            logits = functional.linear(states, table(drawn), biases[drawn])
            logits = logits.masked_fill(drawn == targets[:, None], -torch.inf)
            return (torch.logaddexp(logits.float().logsumexp(1), own) - own).mean()

    def take_steps(steps):
        for _ in steps:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        torch.cuda.synchronize()

    return size / step_seconds(take_steps)


def test_a_whole_run(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(paragraphs()))
    distlm("prepare", tmp_path / "text.txt", "--out", tmp_path / "data", "workers=1").ok()
    runs = {"cpu": [f"parallel.threads={local_cores()}"]}
    if torch.cuda.is_available():
        runs |= {"gpu": ["device=cuda"], "again": ["device=cuda"]}
    found = {}
    for name, settings in runs.items():
        run = tmp_path / name
        distlm(
            "train", tmp_path / "data", "--run", run, "recipe=long", "train.epochs=2", *ALONE, *settings
        ).ok()
        found[name] = perplexity(run, tmp_path / "data")
        rate = np.median([value for _, value in rows(run, "tokens_per_second")])
        print(f"\nA whole run, {name}: perplexity {found[name]:.2f}, {rate:,.0f} tokens/s", end="")
    assert list(found.values()) == pytest.approx([found["cpu"]] * len(found), rel=0.01)
    if "again" in runs:
        assert rows(tmp_path / "again", "loss") == rows(tmp_path / "gpu", "loss")
        assert tensors(tmp_path / "again" / "best") == tensors(tmp_path / "gpu" / "best") != {}


def test_the_launching_threads_time(zipf):
    """Without a GPU, the `meta` device and a graph that does nothing leave the host's own work."""
    config = replace(network(1024, 131_072, "model.dropout=0.1"), device="meta")
    step = torch_step(Shard(config, zipf.counts(), Mesh.alone()), lambda work: lambda: None)
    batches = Batches(zipf.split("train", reach_of(config.model)), 131_072, 0, span=config.train.span)
    planning, launching = [], []

    def plan(number):
        started = time.perf_counter()
        made = step.plan(number, batches[number % 4 + 1])
        planning.append(time.perf_counter() - started)
        return made

    with ThreadPoolExecutor(max(min(local_cores() - 1, 8), 1)) as planners:
        for number, made in enumerate(planners.map(plan, range(40)), 1):
            started = time.perf_counter()
            step.run(made, Rate(number, 0.01, 0.999))
            launching.append(time.perf_counter() - started)
    figures = (
        f"{1e3 * np.median(launching):.2f} ms to launch, {1e3 * np.median(planning):.0f} ms for a planner"
    )
    print(f"\nA step of 131,072 examples: {figures}", end="")


def test_threads(zipf):
    rates, batch = {}, 65_536
    for threads in (count for count in (1, 2, 4, 8, 16) if count <= local_cores()):
        rates[threads], share = measured(network(384, batch), zipf, threads)
        figures = (
            f"{rates[threads]:,.0f} tokens/s, {rates[threads] / rates[1]:.1f}x, {share:.0%} of the limit"
        )
        print(f"\n384 features, batch {batch:,}, threads {threads}: {figures}", end="")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(("features", "batch"), [(1024, 32_768), (384, 16_384)])
def test_a_gpu_beside_plain_torch(zipf, features, batch):
    config = network(features, batch, "device=cuda", "softmax.precision=bfloat16")
    torch.cuda.reset_peak_memory_stats()
    rate, share = measured(config, zipf, min(local_cores(), 8))
    peak, plain = torch.cuda.max_memory_allocated() / 2**30, plain_torch_rate(config, zipf)
    figures = (
        f"{rate:,.0f} tokens/s, {share:.1%} of the limit, {peak:.1f} GiB; plain torch {plain:,.0f} tokens/s"
    )
    print(f"\n{torch.cuda.get_device_name()}, {features} features, batch {batch:,}: {figures}", end="")
