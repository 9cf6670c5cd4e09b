"""The functions behind the commands return what the command line prints, and print nothing themselves."""

import ast
import json
import subprocess
import sys

import pytest

from distlm.config.schema import EvalConfig, ScoreConfig
from distlm.scoring.handle import Handle
from distlm.store.folder import Folder
from distlm.tools import export
from distlm.tools.evaluation import evaluate_models
from distlm.tools.generation import Prompt
from distlm.tools.score import columns_for, score

from support import ROOT, distlm, perplexity


def test_results_agree_with_the_command_line(data, tmp_path, capfd):
    model, text = str(tmp_path / "model"), tmp_path / "text.txt"
    text.write_text("w1 w2\nw3\n")
    (estimated,) = distlm("ngram", data, "--out", model, "order=3").lines()
    handle = Handle.to(Folder(model), fast=False, share_unknown=True)
    (result,) = evaluate_models([model, str(data)], None, EvalConfig())
    scores = "".join(score(handle, None, [str(text)], ScoreConfig(), columns_for(handle, None, "")))
    texts = [Prompt(handle, "w1").continued((0, "generate", number), 1.0, None, 50) for number in range(2)]
    description = export.as_arpa(Folder(model), Folder(tmp_path / "model.arpa"))
    assert capfd.readouterr().out == ""

    assert (estimated.count("-grams"), description) == (3, "an ARPA file of order 3")
    assert result.evaluation.perplexity == perplexity(model, data)
    assert list(map(json.loads, scores.splitlines())) == distlm("score", model, text).json_lines()
    assert texts == distlm("generate", model, "w1", "--count", 2).lines()


def test_no_tool_or_study_prints_or_knows_the_parser():
    for path in [*ROOT.glob("distlm/tools/**/*.py"), *ROOT.glob("distlm/studies/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "module", "name")}
        assert not names & {"print", "stdout", "stderr", "typer"}, path


@pytest.mark.slow
def test_commands_that_need_no_network_import_nothing_slow():
    tools = ["evaluation", "export", "generation", "prepare", "rescoring", "score"]
    others = ["cli", "ngram.estimation.driver", "runtime.tasks", "store.run_folder", "tracking.mirror"]
    modules = ", ".join([*(f"distlm.tools.{name}" for name in tools), *(f"distlm.{name}" for name in others)])
    check = "assert not {'torch', 'ray', 'mlflow', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; {check}"], check=True)
