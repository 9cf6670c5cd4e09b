"""`public.txt` lists the names that users may rely on. The changelog must explain any that is removed."""

import dataclasses
import inspect
from pathlib import Path

import typer

import distlm
from distlm.cli import app

from support import ROOT, SCHEMAS

LISTED = set(Path(__file__).with_name("public.txt").read_text().splitlines())


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for each in command.params:
            if each.param_type_name == "option":
                yield from (f"command {name} {option}" for option in (*each.opts, *each.secondary_opts))
                if "|" in (each.metavar or ""):
                    yield from (
                        f"command {name} {each.opts[0]} {choice}" for choice in each.metavar.split("|")
                    )


def keys(config, prefix=""):
    for field in dataclasses.fields(config):
        key, value = prefix + field.name, getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from keys(value, f"{key}.")
        else:
            yield key
            yield from (f"{key}={choice}" for choice in field.metadata.get("choices", ()))


def settings():
    """A command's keys, less those of the command that it builds on."""
    for schema in SCHEMAS:
        name, inherited = schema.__name__.removesuffix("Config").lower(), set()
        if schema.__base__ in SCHEMAS:
            inherited = set(keys(schema.__base__()))
        yield from (f"setting {name} {key}" for key in keys(schema()) if key not in inherited)
    for path in ROOT.glob("conf/*/*.yaml"):
        yield f"group {path.parent.name}={path.stem}"


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self":
            where = "by name" if each.kind == each.KEYWORD_ONLY else f"at {place}"
            yield f"python {name} {each.replace(annotation=each.empty, default=each.empty)} {where}"


def python_names():
    members = {name: getattr(distlm, name) for name in distlm.__all__}
    for name, member in vars(distlm.Model).items():
        if not name.startswith("_") or name == "__contains__":
            members[f"Model.{name}"] = member
    for name, member in members.items():
        yield f"python {name}"
        if inspect.isfunction(member):
            yield from parameters(name, member)


def today():
    return {*commands(), *settings(), *python_names()}


def test_nothing_public_has_gone():
    assert sorted(LISTED - today()) == []


def test_nothing_has_become_public_unlisted():
    assert sorted(today() - LISTED) == []
