"""With each extension, the sharded step must agree with its formulas under autograd."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import linear

from distlm.data.examples import Examples
from distlm.model.features.spelling import hashed_ngrams
from distlm.model.softmax.tree import ClassOrder
from distlm.step.schedule import Rate
from distlm.step.shard import Shard
from distlm.step.torch_step import TorchStep

from support import on_mesh, take_step, train_config, whole_tables

V, RATE, SHRINK = 301, 0.5, 0.9
COUNTS = 1000 // np.arange(1, V + 1)
WORDS = ["</s>", "<unk>", *(f"w{at}" for at in range(2, V))]
SPELT = "model.subwords=true model.buckets=1024"
SHAPES = [
    "model.tied=true",
    "model.tied=true model.hidden=3 model.nonnegative=true",
    "model.tied=true model.hidden=0 model.direct=true",
    "model.layers=3 model.direct=true",
    SPELT,
    f"{SPELT} parallel.shard_features=true model.nonnegative=true",
    "train.init_features=lsi train.freeze_features=true",
    "softmax=tree",
    f"softmax=tree softmax.normalizer_penalty=0.5 model.tied=true model.layers=2 {SPELT}",
]


def batch(size, step):
    random = np.random.RandomState(step)
    return Examples(np.minimum(random.randint(0, V + 30, (size, 3)), V), random.randint(0, V, size))


def losses_and_normalisers(config, weights, examples):
    model, contexts, targets = config.model, *map(torch.from_numpy, examples)
    features = torch.cat([weights["output"][:, :-1], weights["start"]]) if model.tied else weights["features"]
    if model.subwords:
        means = [weights["spelling"][hashed_ngrams([word], 1024)[0]].mean(0) for word in WORDS[2:]]
        features = features + torch.nn.functional.pad(torch.stack(means), (0, 0, 2, 1))

    def layer(name, given):
        return linear(given, weights[f"hidden.{name}.weight"], weights.get(f"hidden.{name}.bias"))

    state = x = features[contexts].flatten(1)
    if model.hidden:
        a = layer("layer", x).tanh()
        for number in range(model.layers - 1):
            gate = (layer(f"gates.{number}", a) - 1).sigmoid()
            a = gate * layer(f"transforms.{number}", a).tanh() + (1 - gate) * a
        state = torch.cat([a, x], 1) if model.direct else a
    if model.tied and state.shape[1] != model.features:
        state = layer("projection", state)

    def logits(name):
        return linear(state, weights[name][:, :-1], weights[name][:, -1])

    if config.softmax.name != "tree":
        return -logits("output").log_softmax(1)[range(len(x)), targets], logits("output").logsumexp(1)
    classes = torch.from_numpy(ClassOrder(V).classes_of(ClassOrder(V).rows_of(np.arange(V))))
    within = logits("output").masked_fill(classes != classes[targets, None], -torch.inf).log_softmax(1)
    both = logits("classes").log_softmax(1)[range(len(x)), classes[targets]] + within[range(len(x)), targets]
    return -both, logits("classes").logsumexp(1)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("vocab", "data", "size"), [(1, 1, 90), (3, 2, 90), (2, 3, 2)])
def test_steps_and_validation_match_autograd(shape, vocab, data, size):
    common = f"model.order=4 model.features=3 model.hidden=7 model.dropout=0 train.batch_size={size}"
    config = train_config(*f"{common} optimizer=sgd {shape}".split())

    def work(mesh, steps):
        shard = Shard(config, COUNTS, mesh, torch.float64, lambda: pa.array(WORDS))
        step = TorchStep(shard)
        sums = [take_step(step, mesh, Rate(at, RATE, SHRINK), batch(size, at)).item() for at in steps]
        return shard, mesh.data.sum(
            torch.tensor([*sums, *shard.losses([batch(size, 9)])], dtype=torch.float64)
        )

    weights, expected = whole_tables(on_mesh(1, 1, lambda mesh: work(mesh, ())[0])), []
    for step in (1, 2, 3):
        leaves = {name: each.clone().requires_grad_() for name, each in weights.items()}
        losses, normalisers = losses_and_normalisers(config, leaves, batch(size, step))
        (losses + config.softmax.normalizer_penalty * normalisers**2).mean().backward()
        expected.append(losses.detach().sum())
        for name, weight in weights.items():
            if name == "features" and config.train.freeze_features:
                continue
            decayed = weight[:, :-1] if name in ("output", "classes") else weight
            decayed *= 1 if "bias" in name else SHRINK
            weight -= RATE * leaves[name].grad
            if config.model.nonnegative and name in (
                "features",
                "start",
                "spelling",
                "output" * config.model.tied,
            ):
                decayed.clamp_(min=0)
    expected.append(losses_and_normalisers(config, weights, batch(size, 9))[0].sum())

    shards, sums = zip(*on_mesh(vocab, data, lambda mesh: work(mesh, (1, 2, 3)), config), strict=True)
    torch.testing.assert_close(sums, (torch.stack(expected),) * len(sums), rtol=1e-10, atol=0)
    torch.testing.assert_close(whole_tables(shards), weights, rtol=1e-9, atol=1e-12)
