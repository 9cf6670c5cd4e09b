"""Each command that scores a file tells once of the records that it skips."""

import pytest

from support import distlm, ngram

READING = ["text_field=2", "skip_bad=true"]


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    return ngram(data, tmp_path_factory.mktemp("model"), "smoothing=additive", "order=2")


@pytest.fixture
def table(tmp_path):
    (tmp_path / "table.tsv").write_text("1\tw1 w2\n2\n3\tw2 w1\n")
    return tmp_path / "table.tsv"


def assert_warns_once(result):
    assert result.ok().err.count("skipped 1 bad record") == 1


@pytest.mark.parametrize("command", ["eval", "score"])
def test_a_command_that_prints_its_results_warns(model, table, command):
    assert_warns_once(distlm(command, model, table, *READING))


def test_a_rerun_that_has_nothing_to_score_warns_again(model, table, tmp_path):
    for _ in range(2):
        assert_warns_once(distlm("score", model, table, "--out", tmp_path / "out", *READING))


def test_work_whose_receipt_has_other_totals_is_done_again(model, table, tmp_path, monkeypatch):
    command = ["score", model, table, "--out", tmp_path / "out", *READING]
    with monkeypatch.context() as patch:
        patch.setattr(
            "distlm.tools.filtering.tasks.vars", lambda tally: vars(tally) | {"other": 1}, raising=False
        )
        patch.setattr("distlm.tools.filtering.resume.tallies", lambda *_: {})
        distlm(*command)
    receipts = [each for each in (tmp_path / "out").rglob("*.json") if '"other"' in each.read_text()]
    assert receipts
    assert_warns_once(distlm(*command))


def test_references_whose_header_would_be_read_as_text_are_refused(model, tmp_path):
    (tmp_path / "lists").write_text("0 ||| w1 ||| ||| -1\n1 ||| w2 ||| ||| -1\n")
    (tmp_path / "said.tsv").write_text("name\tsentence\nfirst\tw1 w2\n")
    references = ["--references", tmp_path / "said.tsv", "reference_field=2"]
    result = distlm("rescore", model, tmp_path / "lists", "--weight", "1", *references)
    result.refused("line 1: this seems to be a header", "set reference_field='sentence'")
