"""An encoder's operations must mean the same in torch, on the tape and in the count."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import rms_norm
from torch.utils.flop_counter import FlopCounterMode

from distlm.config.schema import ModelConfig
from distlm.errors import UserError
from distlm.kernels.products import multiply
from distlm.kernels.scratch import Scratch
from distlm.kernels.tape import Tape
from distlm.model.compiled.encoder import Activation, CompiledEncoder, is_compiled
from distlm.model.encoders import ENCODERS, Encoder, new_encoder

FORMULAS = {
    "linear": lambda layer, x: layer(x),
    "tanh": torch.tanh,
    "relu_squared": lambda x: x.clamp(min=0) ** 2,
    "norm": lambda x: rms_norm(x, x.shape[1:], eps=1e-6),
    "add": torch.add,
    "join": lambda *parts: torch.hstack(parts),
    "highway": lambda t, g, a: (1 - (g(a) - 1).sigmoid()) * a + (g(a) - 1).sigmoid() * t(a).tanh(),
}


class RandomEncoder(Encoder):
    """Any activation, and any layer, may be used many times or not at all."""

    def __init__(self, seed, inputs):
        super().__init__()
        random, widths = np.random.RandomState(seed), [inputs]
        self.layers, self.steps = nn.ModuleDict(), []

        def layer(*shape):
            name = f"{shape} {random.randint(2)}"
            if name not in self.layers:
                self.layers[name] = nn.Linear(*shape, bias=random.rand() < 0.7)
            return self.layers[name]

        for number in range(random.randint(0, 14)):
            x = max(random.randint(len(widths), size=2))
            name, width = random.choice([*FORMULAS, "dropout"]), widths[x]
            extras, operands = [], [x]
            if name == "linear":
                extras, width = [layer(width, made := int(random.choice([3, 17, inputs])))], made
            elif name == "highway":
                extras = [layer(width, width), layer(width, width)]
            elif name == "dropout":
                extras = [str(number)]
            elif name == "add":
                operands.append(random.choice(np.flatnonzero(np.equal(widths, width))))
            elif name == "join":
                operands.append(other := random.randint(len(widths)))
                width += widths[other]
            self.steps.append((name, extras, operands))
            widths.append(width)
        self.width = widths[-1]

    def run(self, meaning, x):
        made = [x]
        for name, extras, operands in self.steps:
            made.append(meaning(name)(*extras, *(made[at] for at in operands)))
        return made[-1]

    def encode(self, ops, x):
        return self.run(lambda name: getattr(ops, name), x)


def on_the_tape(encoder, x, grad_states, masks):
    """Return the states, and the gradients on x and on each weight."""
    states, grad_x = np.empty_like(grad_states), np.full_like(x, np.nan)
    sums = {each: np.zeros(np.atleast_2d(each.detach()).shape, np.float32) for each in encoder.parameters()}
    compiled, tape = CompiledEncoder(encoder), Tape()
    compiled.record_packing(tape, training=True)
    tape.barrier()
    with tape.task():
        backward = compiled.forward(states, Activation(x, grad_x), Scratch(), masks)
        backward(grad_states, lambda weight, *factors: multiply(sums[weight], *factors, sums[weight]))
    tape.run(1)
    return [torch.from_numpy(each) for each in (states, grad_x, *sums.values())]


@pytest.mark.parametrize("seed", range(80))
def test_a_random_encoder_has_its_formulas_and_their_gradients_on_both_paths(seed):
    torch.manual_seed(seed)
    size, inputs, masks = 1 + seed % 21, 2 + seed % 37, {}
    encoder, x = RandomEncoder(seed, inputs), torch.randn(size, inputs, requires_grad=True)
    grad_states = torch.randn(size, encoder.width)

    def mask(name, width):
        return masks.setdefault(name, 2.0 * (torch.rand(size, width) < 0.6)).numpy()

    def dropout(name, x):
        return x * torch.from_numpy(mask(name, x.shape[1]))

    def with_gradients(states):
        leaves = [x, *encoder.parameters()]
        return [states, *torch.autograd.grad(states, leaves, grad_states, materialize_grads=True)]

    expected = with_gradients(encoder.run((FORMULAS | {"dropout": dropout}).get, x))
    taped = on_the_tape(encoder, x.detach().numpy().copy(), grad_states.numpy().copy(), mask)
    for found in (with_gradients(encoder(x, dropout)), taped):
        for value, wanted in zip(found, expected, strict=True):
            within = 1e-4 * max(wanted.abs().max().item(), 1)
            torch.testing.assert_close(value.reshape(wanted.shape), wanted, rtol=0, atol=within)


@pytest.mark.parametrize("seed", range(20))
def test_the_count_is_torchs_and_one_more_for_each_bias(seed):
    encoder, config = RandomEncoder(seed, 10), ModelConfig(order=3, features=5)
    with FlopCounterMode(display=False) as counter:
        encoder(torch.zeros(1, 10))
    layers = [each for _, extras, _ in encoder.steps for each in extras if isinstance(each, nn.Linear)]
    biases = sum(len(layer.bias) for layer in layers if layer.bias is not None)
    assert encoder.cost(config) == (10, counter.get_total_flops() // 2 + biases)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("layers", [1, 3])
def test_the_built_in_encoders_are_the_manuals_formulas(layers, direct):
    config = ModelConfig(order=3, features=5, hidden=7, layers=layers, direct=direct, tied=True)
    encoder, x = new_encoder(config), torch.randn(4, 10, generator=torch.Generator().manual_seed(0))
    a = encoder.layer(x).tanh()
    for number in range(layers - 1):
        a = FORMULAS["highway"](encoder.transforms[number], encoder.gates[number], a)
    torch.testing.assert_close(encoder(x), encoder.projection(torch.hstack([a, x]) if direct else a))


@pytest.mark.parametrize(
    ("encode", "tied", "message"),
    [
        (lambda self, ops, x: ops.linear(self.layer, ops.join(x, x)), False, "linear layer is 20 wide.* 10"),
        (lambda self, ops, x: ops.add(x, ops.linear(self.layer, x)), False, "sum is 7 wide.* 10"),
        (lambda self, ops, x: ops.highway(self.layer, self.layer, x), False, "highway layer is 7 wide"),
        (lambda self, ops, x: x, False, "the state is 10 wide.* 7"),
        (lambda self, ops, x: ops.linear(self.layer, x), True, "tied state is 7 wide.* 5"),
        (lambda self, ops, x: ops.linear(nn.Linear(10, 7), x), False, "nn.ModuleList"),
        (lambda self, ops, x: ops.linear(self.layer.requires_grad_(False), x), False, "trained nn.Linear"),
        (lambda self, ops, x: ops.linear(self.layer, x * 1.0), False, "only its `ops`"),
        (lambda self, ops, x: torch.tanh(x), False, "only its `ops`"),
        (Encoder.encode, False, "either `encode` or `forward`"),
    ],
)
def test_what_the_tape_would_get_wrong_is_refused_before_any_kernel_runs(monkeypatch, encode, tied, message):
    def make(config):
        encoder = type("Unfit", (Encoder,), {"encode": encode, "width": 7, "cost": lambda *_: (1, 1)})()
        encoder.layer = nn.Linear(10, 7)
        return encoder

    monkeypatch.setitem(ENCODERS, "unfit", make)
    with pytest.raises(UserError, match=message):
        new_encoder(ModelConfig(order=3, features=5, encoder="unfit", tied=tied))


@pytest.mark.parametrize("method", ["forward", "read"])
def test_an_encoder_that_goes_its_own_way_is_not_compiled(method):
    assert is_compiled(RandomEncoder(0, 5))
    assert not is_compiled(type("Own", (RandomEncoder,), {method: lambda *arguments: None})(0, 5))
