"""At its extremes, every numeric setting and option gives a sane result or a refusal that names it.

The settings and their limits are read from the schema, and the options from the command line's parser.
"""

import inspect
import json
import math
import re
import resource
import sys
import typing
from contextlib import suppress
from dataclasses import is_dataclass

import numpy as np
import psutil
import pytest
import typer

from distlm.cli import app
from distlm.config import schema
from distlm.config.compose import Given, Settings
from distlm.config.schema import with_values
from distlm.config.values import check
from distlm.errors import DistlmError, UserError
from distlm.machine import local_cores
from distlm.planning.costs import Speeds
from distlm.runtime import connection
from distlm.training import budget

from support import SCHEMAS, SMALL, distlm, log_probs, made_up_text

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]

HUGE = 10**400
NO_RAY = "this test starts no Ray"
NETWORK = [*SMALL, "softmax.name=sampled", "softmax.samples=16", "train.max_steps=2"]
COMMANDS = {
    "prepare": "{text} --out {out}",
    "train": "{data} --run {out} " + " ".join(NETWORK),
    "bench": "{data} --out {out} tracking.enabled=false",
    "plan": "{data}",
    "eval": "{model} {data}",
    "score": "{model} {text} --out {out}",
    "ngram": "{data} --out {out}",
    "rescore": "{model} {nbest} --weight 1",
    "complete": "{model} {questions}",
    "generate": "{model}",
    "neighbors": "{model} w1",
    "mix": "{model} --fit {data} --out {out}",
}
# These have their full effect only together with other arguments.
COMPANIONS = {
    "delta": "smoothing=additive",
    "classes": "smoothing=classes",
    "model.buckets": "model.subwords=true",
    "model.window": "model.encoder=long model.direct=false model.order=256",
    "model.averages": "model.encoder=long model.direct=false model.order=8",
    "softmax.scratch_mib": "softmax.name=exact",
    # SGD multiplies the rate by the batch size, and only a later step or a validation sees a divergence.
    "optimizer.lr": "optimizer.name=sgd validation.every_steps=1",
    "optimizer.slowdown": "optimizer.schedule=inverse",
    "parallel.max_workers": "parallel.data=null",
    "parallel.min_workers": "parallel.data=null parallel.max_workers=1",
    "corpus.tokens": "model.features=8 train.batch_size=4096",
    "--senses": "--corpus {text}",
}
ENDLESS = {("generate", "--count"), ("bench", "bench.budgets")}  # A large number rightly takes for ever.


def numeric_settings(kind, prefix=""):
    """Yield each key, its type of number, and whether it is a list."""
    for name, annotation in typing.get_type_hints(kind).items():
        types = {annotation, *typing.get_args(annotation)}
        if is_dataclass(annotation):
            yield from numeric_settings(annotation, f"{prefix}{name}.")
        elif numbers := types & {int, float}:
            yield prefix + name, numbers.pop(), typing.get_origin(annotation) is list
        elif typing.Any in types and name != "data":  # It takes units, and is read as its type of number.
            is_list = typing.get_origin(annotation) is list
            read = getattr(checked(kind(**{name: [1] if is_list else 1})), name)
            yield prefix + name, type(read[0] if is_list else read), is_list


def checked(config):
    check(config, combinations=False)
    return config


def is_allowed(kind, key, value):
    try:
        checked(with_values(kind(), {key: value}))
    except UserError as error:
        assert key in str(error)
        return False
    return True


def limit(allows, inside, outside):
    """Find by bisection the last integer that is allowed on the way from `inside` to `outside`."""
    if allows(outside):
        return outside
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        inside, outside = (middle, outside) if allows(middle) else (inside, middle)
    return inside


def nth_float(rank):
    return math.copysign(np.int64(abs(rank)).view(np.float64), rank)


def extremes(kind, key, number, is_list):
    """Return the least and the greatest value that the schema allows, and a billion if it allows that."""

    def allows(value):
        return is_allowed(kind, key, [value] if is_list else value)

    inside = next(filter(allows, map(number, (1, 0, 8, 1024))))
    if number is int:
        ends = [
            sign * HUGE if allows(sign * HUGE) else limit(allows, inside, sign * 2**64) for sign in (-1, 1)
        ]
    else:
        assert not any(map(allows, (math.nan, math.inf, -math.inf))), key
        start, end = np.array([inside, sys.float_info.max]).view(np.int64).tolist()
        ends = [nth_float(limit(lambda at: allows(nth_float(at)), start, each)) for each in (-end, end)]
    values = sorted({*ends, *filter(allows, [number(10**9)])})
    return [f"[0,{value}]" if key == "prune" else f"[{value}]" if is_list else value for value in values]


def settings():
    """`bench` and `plan` are tried with the keys that they add to those of `train`."""
    for kind in SCHEMAS:
        is_wider = issubclass(kind, schema.TrainConfig) and kind is not schema.TrainConfig
        inherited = list(numeric_settings(schema.TrainConfig)) if is_wider else []
        for setting in numeric_settings(kind):
            if setting not in inherited:
                command = kind.__name__.removesuffix("Config").lower()
                yield pytest.param(command, kind, setting, id=f"{command} {setting[0]}")


def options():
    parsers = typer.main.get_command(app).commands
    for command in app.registered_commands:
        parameters = inspect.signature(command.callback).parameters
        for option in parsers[command.name].params:
            if number := re.match(
                r"(typing.Annotated\[)?(int|float)\b", str(parameters[option.name].annotation)
            ):
                name = option.opts[0]
                yield pytest.param(command.name, name, number[2], id=f"{command.name} {name}")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, quiet):
    folder = tmp_path_factory.mktemp("extremes")
    paths = {name: folder / name for name in ("text", "nbest", "data", "model")} | {
        "questions": folder / "questions.csv"
    }
    paths["questions"].write_text("id,question,a,b\n1,w1 ___ w3,w2,w4\n")
    paths["text"].write_text(made_up_text(60, words=20))
    paths["nbest"].write_text("0 ||| w1 w2 w3 w4 ||| f= 1 ||| -1\n0 ||| w2 w5 w1 ||| f= 1 ||| -2\n")
    distlm("prepare", paths["text"], "--out", paths["data"], "split.valid=0.2", "split.test=0.2").ok()
    distlm("train", paths["data"], "--run", paths["model"], *SMALL).ok()
    return paths


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    """Commands see 4 GiB, and cannot take much more. They stop where Ray would start, and time nothing."""

    def private_ray(cpus, gpus):
        assert cpus <= max(64, 4 * local_cores()), "Ray would start a process for each"
        raise DistlmError(NO_RAY)

    monkeypatch.setattr(connection, "private_ray", private_ray)
    monkeypatch.setattr("distlm.planning.planner.calibrate", lambda *_: Speeds())
    monkeypatch.setattr(budget, "_LONGEST_REHEARSAL", 0.01)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "4096")
    before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and before[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**33, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.fixture(autouse=True)
def without_hydra(monkeypatch):
    """Put the values straight into the schema. Composing them would take most of the time of these tests."""

    def values(settings):
        given = dict(each.split("=") for each in settings.overrides)
        for key, text in given.items():
            with suppress(ValueError):
                given[key] = json.loads(text)
        given.pop("model", None)  # The only preset in use is that of the schema's values.
        return given | {key: value for key, value in settings.literals.items() if value}

    monkeypatch.setattr(Settings, "unchecked", lambda self: with_values(self.schema(), values(self)))
    monkeypatch.setattr(
        Settings,
        "given",
        lambda self: Given(frozenset(values(self)), None, "model=default" in self.overrides),
    )


def assert_sane(command, name, arguments, inputs, out):
    words = f"{COMMANDS[command]} {COMPANIONS.get(name, '')}".split()
    result = distlm(command, *(each.format(**inputs, out=out) for each in words), *arguments)
    if result.code:
        *notes, error = result.err.splitlines()
        assert name in error or NO_RAY in error, (arguments, error)
        if not re.search(f"{NO_RAY}|diverged", error):  # Only training can show that a rate is too high.
            assert (result.code, notes, out.exists()) == (2, [], False), (arguments, result)
        return
    assert not re.search(r"\b(nan|inf|infinity)\b", result.out, re.IGNORECASE), (arguments, result.out)
    assert command != "generate" or "<unk>" not in result.out or name == "--next", arguments
    if command in ("train", "ngram", "mix"):
        assert np.isfinite(log_probs(out, inputs["data"])).all(), arguments


@pytest.mark.parametrize(("command", "kind", "setting"), list(settings()))
def test_a_setting(command, kind, setting, inputs, tmp_path):
    values = extremes(kind, *setting)
    for at, value in enumerate(values[:1] if (command, setting[0]) in ENDLESS else values):
        assert_sane(command, setting[0], [f"{setting[0]}={value}"], inputs, tmp_path / str(at))


@pytest.mark.parametrize(("command", "option", "number"), list(options()))
def test_an_option(command, option, number, inputs, tmp_path):
    largest = [] if (command, option) in ENDLESS else [10**9, HUGE]
    floats = [-sys.float_info.max, math.ulp(0), sys.float_info.max, math.inf, math.nan]
    for at, value in enumerate([-1, 0, 1, *(largest if number == "int" else floats)]):
        assert_sane(command, option, [f"{option}={value}"], inputs, tmp_path / str(at))
