"""The commands in the manual and in `--help`: all are well formed, and the quick ones run."""

import gzip
import json
import random
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import typer

from distlm.cli import app
from distlm.config.compose import Settings
from distlm.runtime.connection import private_ray

from support import ROOT, distlm

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
NOT_QUICK = re.compile(
    r"s3://|ray\.address|--corpus (brown|ptb|wikitext2)|\bbrown\b(?!\.)|"
    r"^distlm (bench|plan|reproduce|submit|sync)| -m |hogwild|cuda|parallel\.vocab"
)


def blocks(page, *languages):
    return re.findall(
        rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


def commands_in(page):
    """As they are typed, with the files that a console block shows."""
    for block in blocks(page, "sh", "console"):
        if block.startswith("$ "):
            for typed, shown in re.findall(r"^\$ (.*'\n.*\n.*'|.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                yield f"printf %s {shlex.quote(shown)} > {typed[4:]}" if typed.startswith("cat ") else typed
        else:
            yield from (line for line in block.replace("\\\n", "").splitlines() if line.startswith("distlm "))


def examples_of(name):
    return re.findall(r"^ +(?:echo .*\| )?(distlm .*)", distlm(name, "--help").ok().out, re.MULTILINE)


def assert_well_formed(typed):
    _, name, *arguments = shlex.split(typed, comments=True)
    if "COMMAND..." in arguments:  # a synopsis
        return
    COMMANDS[name].make_context(name, list(arguments))
    if any("--cfg" in each.opts for each in COMMANDS[name].params):
        as_yaml = Settings.as_yaml  # It checks the settings, but refuses a sweep.
        with patch.object(
            Settings,
            "as_yaml",
            lambda settings, _: str([as_yaml(each, True) for _, each in settings.sweep()]),
        ):
            distlm(name, *arguments, "--cfg", "job").ok()


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example(name):
    examples = examples_of(name)
    assert examples and all(each.split()[1] == name for each in examples)
    for example in examples:
        assert_well_formed(example)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """The files that the examples speak of, and what other pages would have made of them."""
    folder = tmp_path_factory.mktemp("stock")
    lines = (ROOT / "tests/formats/text.txt").read_text().splitlines()
    lines += ["The Commission has made three proposals.", "Turn right at the café.", "The gull is right."]
    lines += [" ".join(f"word{number}" for number in range(first, 30, 3)) for first in range(3)]
    draw = random.Random(0)
    texts = [" ".join(draw.sample(lines, 2)) for _ in range(100)]
    text = "\n".join(texts) + "\n"
    files = dict.fromkeys(["corpus.txt.gz", "english.txt.gz", "more/a.txt", "new/a.txt", "brown.txt"], text)
    for name in ("train.txt", "valid.txt", "test.txt", "article.txt"):
        files[name] = "".join(" ".join(draw.sample(lines, 2)) + "\n" for _ in range(100)).replace("é", "e")
    files["crawl/brown.jsonl.gz"] = "".join(json.dumps({"text": each}) + "\n" for each in texts)
    files["glove.6B.100d.txt"] = "ferry" + " 0.1" * 100 + "\n"
    for name, content in files.items():
        path = folder / "files" / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    distlm("prepare", folder / "files/corpus.txt.gz", folder / "files/more", "--out", folder / "data").ok()
    distlm("train", folder / "data", "--run", folder / "run", "tracking.enabled=false").ok()
    special = [
        "model=default",
        "model.subwords=true",
        "model.buckets=1024",
        "softmax.normalizer_penalty=0.3",
        "train.epochs=1",
    ]
    distlm("train", folder / "data", "--run", folder / "special", *special, "tracking.enabled=false").ok()
    distlm("ngram", folder / "data", "--out", folder / "ngram").ok()
    distlm("export", folder / "ngram", "--format", "arpa", "--out", folder / "files/theirs.arpa").ok()
    return folder


def furnish(folder, stock, text):
    """With all that `text` reads and does not write."""
    shutil.copytree(stock / "files", folder, dirs_exist_ok=True)
    places = {
        "data": ["data/corpus", "data/english"],
        "run": ["runs/first", "runs/sweep/one", "runs/study/one", "runs/plain"],
        "special": ["models/english", "runs/subwords", "runs/nonnegative"],
    }
    for source, names in places.items():
        for name in names:
            if name.removesuffix("/one") in text and not re.search(rf"--(out|run) {name}\b", text):
                shutil.copytree(stock / source, folder / name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(commands_in(page))], ids=lambda page: page.name
)
def test_the_manuals_commands(page, stock, tmp_path, monkeypatch):
    commands = list(commands_in(page))
    furnish(tmp_path, stock, "\n".join(commands))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distlm.training.budget._LONGEST_REHEARSAL", 0.1)  # A budget of 10m would take 24 s.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    for typed in commands:
        if not typed.startswith("distlm ") or " | " in typed:
            subprocess.run(["bash", "-o", "pipefail", "-c", typed], check=True)
        elif NOT_QUICK.search(typed) or page.name == "performance.md":
            assert_well_formed(typed)
        else:
            untracked = ["tracking.enabled=false"] * typed.startswith("distlm train")  # to save seconds
            untracked += ["train.tokens=2k"] * (typed.startswith("distlm train") and "--run" in typed)
            distlm(*shlex.split(typed, comments=True)[1:], *untracked).ok()


def python_examples(*, for_decoders):
    """Those for the speech decoders need packages that may be absent."""
    examples = blocks(ROOT / "docs/python.md", "python")
    return "\n".join(example for example in examples if (").for_" in example) == for_decoders)


@pytest.mark.slow
def test_the_python_examples(stock, tmp_path, monkeypatch):
    furnish(tmp_path, stock, "models/english")
    monkeypatch.chdir(tmp_path)
    code = python_examples(for_decoders=False)
    exec(code.replace('"model=mlp9"', '"model=mlp9", "tracking.enabled=false"'), names := {})
    assert names["status"]["state"] == "finished"


@pytest.mark.slow
def test_the_decoders_examples(stock, tmp_path, monkeypatch):
    pytest.importorskip("pyctcdecode")
    pytest.importorskip("flashlight")
    furnish(tmp_path, stock, "models/english")
    monkeypatch.chdir(tmp_path)
    exec(python_examples(for_decoders=True), names := {})
    assert names["text"] == "the gull" and names["log10_prob"] < 0


@pytest.mark.slow
def test_the_example_of_reading_prepared_data(stock, tmp_path, monkeypatch, capsys):
    (block,) = blocks(ROOT / "docs/formats.md", "python")
    furnish(tmp_path, stock, block)
    monkeypatch.chdir(tmp_path)
    exec(block, {})
    assert capsys.readouterr().out.startswith("['")


def test_the_table_of_packages_has_the_layers_that_lint_enforces():
    (contract, *_) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    section = (ROOT / "docs/architecture.md").read_text().split("\n## Packages\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_source_files_exist(page):
    paths = re.findall(r"`((?:distlm|tests|conf|cluster|docker|jobs)/[\w./-]*)[ `]", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists() and not path.endswith(".db")] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in titles], (
                target
            )


@pytest.mark.parametrize("library", ["datasets", "datatrove", pytest.param("ray", marks=pytest.mark.cluster)])
def test_the_examples_of_other_pipelines_keep_what_score_does(stock, tmp_path, monkeypatch, library):
    pytest.importorskip(library)
    furnish(tmp_path, stock, "models/english")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    rows = list(map(json.loads, distlm("score", "models/english", "crawl").ok().out.splitlines()))
    limit = sorted(row["perplexity"] for row in rows)[len(rows) // 2] * 1.0001
    (block,) = (
        each for each in blocks(ROOT / "docs/filtering.md", "python") if library in each.partition("\n\n")[0]
    )
    with private_ray(2, 0) if library == "ray" else nullcontext():
        exec(block.replace("1000", str(limit)), {})
    written = [path.read_bytes() for path in Path().glob("kept/*") if path.is_file()]
    lines = b"".join(gzip.decompress(each) if each[:1] == b"\x1f" else each for each in written).splitlines()
    assert len(lines) == sum(row["perplexity"] < limit for row in rows) > 0
