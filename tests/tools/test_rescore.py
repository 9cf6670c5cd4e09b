import csv
import itertools
import json
import random
import shutil

import numpy as np
import pytest

import distlm as package
from distlm.config.schema import RescoreConfig
from distlm.model.softmax.exact import ExactSoftmax
from distlm.store.folder import Folder
from distlm.tools.rescoring.nbest import read_lists
from distlm.tools.rescoring.word_errors import edit_distance

from support import distlm, made_up_text

HYPOTHESES = [
    ("007", "w9 w9 w9", -1.0),
    ("007", "w1 w10 w73", -1.5),
    ("007", "", -1.2),
    ("utt b", "w2 martian", -3.0),
    ("7", '"w1" w2', 0.0),
    ("utt b", "w2 venusian", -3.0),
]


def moses(path, hypotheses=HYPOTHESES):
    lines = (f"{name} ||| {text} ||| am= {score} ||| {score} ||| 0-0\r\n" for name, text, score in hypotheses)
    path.write_text("".join(lines), "utf-8-sig")
    return path


def table(path):
    with path.open("w", newline="") as file:
        rows = [(score, "x", name, text) for name, text, score in HYPOTHESES]
        csv.writer(file, "excel-tab").writerows([("score", "note", "id", "text"), *rows])
    return path


def ranked(model, weight, penalty):
    ids = list(dict.fromkeys(name for name, _, _ in HYPOTHESES))
    totals = [
        (name, text, score + weight * model.score(text) + penalty * len(text.split()))
        for name, text, score in HYPOTHESES
    ]
    totals.sort(key=lambda each: (ids.index(each[0]), -each[2] if weight or penalty else 0))
    return [(name, text, pytest.approx(total, abs=1e-5)) for name, text, total in totals]


@pytest.mark.parametrize(("weight", "penalty"), [(0, 0), (1, 0), (0.5, 2), (0, -1)])
def test_both_formats_are_ranked_and_lose_nothing(models, tmp_path, weight, penalty):
    model, options = models["mixture"], ["--weight", weight, "--penalty", penalty]
    expected = ranked(package.load(model), weight, penalty)
    cells = [
        line.split(" ||| ") for line in distlm("rescore", model, moses(tmp_path / "a"), *options).lines()
    ]
    assert [(name, text, float(total)) for name, text, _, total, _ in cells] == expected
    assert all(features.startswith("am= ") and " distlm= -" in features for _, _, features, *_ in cells)
    rows = list(
        csv.DictReader(
            distlm("rescore", model, table(tmp_path / "a.tsv"), *options).lines(), dialect="excel-tab"
        )
    )
    assert [(row["id"], row["text"], float(row["distlm_total"])) for row in rows] == expected
    assert {row["note"] for row in rows} == {"x"}
    firsts = [next(its)[1] for _, its in itertools.groupby(expected, lambda each: each[0])]
    assert distlm("rescore", model, tmp_path / "a", *options, "--best").lines() == firsts


def test_each_distinct_context_is_computed_once(unbroken, tmp_path, monkeypatch):
    computed, original = [], ExactSoftmax.log_normalisers

    def counted(self, states):
        computed.append(len(states.unique(dim=0)))
        return original(self, states)

    monkeypatch.setattr(ExactSoftmax, "log_normalisers", counted)
    hypotheses = [(at // 10, f"w1 w2 w{at % 2}", 0) for at in range(5000)]
    distlm("rescore", unbroken, moses(tmp_path / "a", hypotheses), "--weight", 1).ok()
    assert computed == [5]


def plain_distance(a, b):
    row = list(range(len(b) + 1))
    for at, word in enumerate(a, 1):
        above, row = row, [at]
        for place, other in enumerate(b):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def test_edit_distance_is_the_textbooks():
    draw = random.Random(0)
    for _ in range(500):
        a, b = (draw.choices("abc", k=draw.choice([0, 1, 5, 9, 70])) for _ in range(2))
        assert edit_distance(a, b) == plain_distance(a, b)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1000])
def test_tuning_beats_the_decoder_and_any_plain_grid_in_any_unit(models, tmp_path, unit):
    draw, references, hypotheses = random.Random(0), made_up_text(60, seed=9).splitlines(), []
    for name, truth in enumerate(references):
        noisy = [
            [draw.choice([word] * 8 + ["", f"w{draw.randrange(40)}"]) for word in truth.split()]
            for _ in range(8)
        ]
        texts = [" ".join(filter(None, words)) for words in noisy]
        scores = [unit * (draw.gauss(0, 3) - plain_distance(truth.split(), text.split())) for text in texts]
        hypotheses += sorted(zip([name] * 8, texts, scores, strict=True), key=lambda each: -each[2])
    (tmp_path / "truth").write_text("\n".join(references) + "\n\n")
    (tmp_path / "named").write_text(
        "".join(f"{at}\t{text}\n" for at, text in list(enumerate(references))[::-1])
    )
    command = ["rescore", models["ngram"], moses(tmp_path / "a", hypotheses)]
    tuned = distlm(*command, "--references", tmp_path / "truth", "--tune", "--json").json()
    assert tuned["wer_oracle"] <= tuned["wer"] < tuned["wer_before"]

    def rate(texts):
        return sum(map(plain_distance, map(str.split, references), map(str.split, texts))) / tuned["words"]

    options = distlm(*command, "--references", tmp_path / "named", "--tune").lines()[0].split()
    assert rate(distlm(*command, *options, "--best").lines()) == tuned["wer"]
    assert rate([text for _, text, _ in hypotheses[::8]]) == tuned["wer_before"]
    for weight, penalty in itertools.product([0.5, 2], [0, 2, 4]):
        options = ["--weight", weight * unit, "--penalty", penalty * unit, "--best"]
        assert tuned["wer"] <= rate(distlm(*command, *options).lines())


def test_mistakes_get_one_line(models, tmp_path):
    def rescore(name, content, *options):
        (tmp_path / name).write_text(content)
        return distlm("rescore", models["ngram"], tmp_path / name, "--weight", 1, *options)

    rescore("a", "0 ||| w1 ||| f ||| 1\n0\tw2\t1").refused("line 2", "format=tsv")
    rescore("a", "0 ||| w1 ||| f ||| nan").refused("line 1", "'nan'")
    rescore("a", "\n").refused("no hypothesis")
    rescore("a.tsv", "0\tw1\t-1").refused("header", "'text'")
    rescore("a.tsv", "id\ttext\n0\tw1").refused("score")
    rescore("a.tsv", "id\ttext\tscore\n0\tw1\t-1,5").refused("row 1", "'-1,5'")
    two = "0 ||| w1 ||| f ||| 1\n1 ||| w1 ||| f ||| 2\n1 ||| w2 ||| f ||| 1"
    rescore("a", two, "--tune").refused("--references")
    for references, words in (("w1", "1 references for 2"), ("0\tw1", "id '1'"), ("0\tw1\n0\tw2", "twice")):
        (tmp_path / "truth").write_text(references)
        rescore("a", two, "--references", tmp_path / "truth").refused(words)


def test_references_may_start_with_ids_and_a_skipped_hypothesis_is_reported(models, tmp_path):
    (tmp_path / "lists").write_bytes(b"u1 ||| w1 w2 ||| ||| 0\nu2 ||| w3 ||| ||| 0\nu2 ||| \xe9 ||| ||| 9\n")
    (tmp_path / "truth").write_text("u2 w3\nu1 w1 w2\n")
    options = ["--references", tmp_path / "truth", "--weight", 1, "--json", "skip_bad=true"]
    result = distlm("rescore", models["ngram"], tmp_path / "lists", *options)
    assert (result.json()["wer"], result.json()["words"]) == (0, 3)
    assert "skipped 1 bad record" in result.err and "'u1' is read as 'w1 w2'" in result.err


@pytest.fixture
def development(tmp_path):
    """Lists in which the decoder prefers to replace a word with an unknown one, and their references."""
    references = made_up_text(12, seed=9, words=10).splitlines()
    hypotheses = [
        each
        for at, text in enumerate(references)
        for each in ((at, " ".join(["martian", *text.split()[1:]]), 0), (at, text, -0.01))
    ]
    (tmp_path / "truth").write_text("\n".join(references))
    return [moses(tmp_path / "lists", hypotheses), "--references", tmp_path / "truth"]


def test_the_report_counts_errors_and_unknown_words(models, development):
    command = ["rescore", models["ngram"], *development]
    rates, words = distlm(*command, "--tune", "--json").json(), len(development[2].read_text().split())
    assert (rates["words"], rates["lists"], rates["oov_rate"]) == (words, 12, 12 / (2 * words))
    assert rates["errors"]["wer_before"] == {"substitutions": 12, "insertions": 0, "deletions": 0}
    assert rates["wer_cross_validated"] == rates["wer"] == 0
    low, high = rates["change"]["interval"]
    assert low < rates["change"]["wer"] == -12 / words < high < 0
    assert distlm(*command, "--tune").lines()[-1].endswith("rescoring helps")
    assert "too few lists changed" in distlm(*command, "--weight", 0).lines()[-1]


def test_one_list_is_tuned_but_not_judged(models, tmp_path):
    (tmp_path / "truth").write_text("w1")
    command = ["rescore", models["ngram"], moses(tmp_path / "a", HYPOTHESES[:3]), "--tune"]
    command += ["--references", tmp_path / "truth"]
    rates = distlm(*command, "--json").json()
    assert rates["change"] is None and "wer_cross_validated" not in rates
    assert "cannot be cross-validated" in distlm(*command).lines()[-1]


def test_the_report_gives_each_rate_once(models, development):
    lines = distlm("rescore", models["ngram"], *development, "--weight", 0).lines()
    assert lines[1].split()[:3] == ["word", "error", "rate"] and lines[2].startswith("the decoder's choice")


def test_a_weight_is_required(models, development):
    for arguments in (development[:1], development, [development[0], "--penalty", 1]):
        distlm("rescore", models["ngram"], *arguments).refused("--tune", "--weight", "--load-weights")


def test_costs_are_refused_until_negated_and_unsorted_lists_are_warned_of(models, tmp_path):
    def rescore(hypotheses):
        return distlm(
            "rescore", models["ngram"], moses(tmp_path / "a", hypotheses), "--weight", 1e-3, "--best"
        )

    # These are acoustic costs, in lists that the decoder sorted by their total cost.
    costs = [(at, f"w{rank}", cost) for at in range(5) for rank, cost in enumerate([10, 12, 11.5])]
    rescore([*costs, (5, "w1", 9), (5, "w2", 8)]).refused("costs", "by -1")
    negated = rescore([(name, text, -cost) for name, text, cost in costs])
    assert negated.lines() == ["w0"] * 5 and "warning" not in negated.err
    assert "in 1 of 2 lists" in rescore([(0, "w1", 1), (0, "w2", 2), (1, "w1", 2), (1, "w2", 1)]).ok().err


def test_references_for_other_lists_are_refused(models, development, tmp_path):
    lines, file = development[2].read_text().splitlines(), tmp_path / "weights.json"
    by_wrong_id = [f"{(at + 1) % 12}\t{line}" for at, line in enumerate(lines)]
    for wrong in (lines[1:] + lines[:1], by_wrong_id, ["no such words"] * 12):
        development[2].write_text("\n".join(wrong))
        result = distlm("rescore", models["ngram"], *development, "--tune", "--save-weights", file)
        result.refused(development[2], "other lists")
    assert not file.exists()


def test_a_short_slip_is_refused_and_repeated_prompts_are_not(models, tmp_path):
    draw = np.random.RandomState(0)
    said = [" ".join(f"w{word}" for word in draw.randint(90, size=10)) for _ in range(60)]

    def rescored(references, heard):
        (tmp_path / "truth").write_text("\n".join(references))
        lists = moses(tmp_path / "lists", [(at, text, 0) for at, text in enumerate(heard)])
        return distlm("rescore", models["ngram"], lists, "--references", tmp_path / "truth", "--weight", 1)

    assert "other lists" in rescored(said[:20] + said[21:28] + said[20:21] + said[28:], said).err
    prompts = [text for text in said[:6] for _ in range(10)]
    rescored(prompts, [text.replace(" ", " um ", draw.randint(5)) for text in prompts]).ok()


@pytest.mark.parametrize(
    ("heard", "said"),
    [("le cafe\u0301 ferme\u0301", "le café fermé"), ("die straße Été", "DIE STRASSE E\u0301TE\u0301")],
)
def test_case_and_unicode_form_make_no_errors(models, tmp_path, heard, said):
    (tmp_path / "truth").write_text(f"{said} où")
    command = ["rescore", models["ngram"], moses(tmp_path / "a", [(0, f"{heard} ou", 0)]), "--weight", 1]
    result = distlm(*command, "--references", tmp_path / "truth", "--json")
    assert result.json()["wer"] == 1 / 4  # An accent still counts.
    assert distlm(*command, "--best").lines() == [f"{heard} ou"]


@pytest.mark.parametrize("suffix", ["tsv", "jsonl"])
def test_a_rescored_table_gives_what_the_original_gives(models, development, tmp_path, suffix):
    lists = read_lists(Folder(development[0]).entry(), RescoreConfig())
    original, again = tmp_path / f"original.{suffix}", tmp_path / f"again.{suffix}"

    def rescore(file, *options):
        return distlm("rescore", models["ngram"], file, "--weight", 1, *options)

    def write(rows):
        if suffix == "tsv":
            lines = ["id\ttext\tscore", *("{}\t{}\t{}".format(*row) for row in rows)]
        else:
            lines = [json.dumps(dict(zip(("id", "text", "score"), row, strict=True))) for row in rows]
        original.write_text("\n".join(lines))
        again.write_text(rescore(original).ok().out)

    write([hypothesis[:3] for hypothesis in lists.hypotheses])
    for options in ([], ["--best"], development[1:]):
        result = rescore(again, *options).ok()
        assert result.out == rescore(original, *options).ok().out and "warning" not in result.err
    rescore(again, "score_field=distlm_total").refused("already includes a model")

    write([(hypothesis.id, hypothesis.text, 0) for hypothesis in lists.hypotheses])
    assert rescore(again).ok().out == again.read_text()
    rescore(again, *development[1:]).refused("tie", "original lists")


def test_rescored_moses_lists_are_refused(models, tmp_path):
    command = ["rescore", models["ngram"], "--weight", 1]
    (tmp_path / "again").write_text(distlm(*command, moses(tmp_path / "a")).ok().out)
    distlm(*command, tmp_path / "again").refused("already includes a model", "original lists")


def test_saved_weights_are_applied_and_know_what_they_were_tuned_with(models, development, tmp_path):
    model, lists, file = models["ngram"], development[0], tmp_path / "weights.json"
    for _ in range(2):  # The same command may replace its own file.
        options = distlm("rescore", model, *development, "--tune", "--save-weights", file).lines()[0].split()

    def applied(model, *arguments):
        return distlm("rescore", model, *arguments, "--load-weights", file)

    assert applied(model, lists).ok().out == distlm("rescore", model, lists, *options).out
    distlm("export", model, "--format", "arpa", "--out", tmp_path / "same.arpa").ok()
    for same in (shutil.copytree(model, tmp_path / "copy"), tmp_path / "same.arpa"):
        assert "warning" not in applied(same, lists).ok().err
    applied(models["mixture"], lists).refused("another model", "tune again")
    applied(model, lists, "--fold-case").refused("no options, but are used with --fold-case")
    assert "tuned on these references" in applied(model, *development).ok().err


def test_mistakes_with_saved_weights_get_one_line(models, development, tmp_path):
    command, file = ["rescore", models["ngram"], *development], tmp_path / "weights.json"
    distlm(*command, "--save-weights", file).refused("--tune")
    distlm(*command, "--load-weights", file).refused("does not exist")
    distlm(*command, "--load-weights", file, "--tune").refused("--tune", "--load-weights")
    distlm(*command, "--load-weights", file, "--penalty", 0).refused("--penalty", "--load-weights")
    for other in (tmp_path, development[0]):
        distlm(*command, "--tune", "--save-weights", other).refused("exists", "--save-weights")
    distlm(*command, "--tune", "--save-weights", file).ok()
    text = file.read_text()
    changes = [{"weight": "1"}, {"penalty": float("nan")}, {"tuned_with": {}}, {"kind": "model"}]
    for damaged in (
        text[:50],
        "",
        "[]",
        "\udcff",
        *(json.dumps(json.loads(text) | each) for each in changes),
    ):
        file.write_text(damaged, errors="surrogateescape")
        distlm(*command, "--load-weights", file).refused(file, "damaged", "--save-weights")
    file.write_text(json.dumps(json.loads(text) | {"format": 2}))
    distlm(*command, "--load-weights", file).refused("format 2", "upgrade")


@pytest.mark.parametrize("quoting", ["true", "false"])
def test_a_table_holds_no_formula_and_reads_back_the_same(models, tmp_path, quoting):
    texts = ["=1+1", "- w1 w2", "@w1", "+w2", '"=2+2"', "-", "-1.5e-3", "w1 = w2"]
    dialect = {"delimiter": "\t"} | (
        {} if quoting == "true" else {"quoting": csv.QUOTE_NONE, "quotechar": None}
    )
    with (tmp_path / "in.tsv").open("w", newline="") as file:
        given = [["id", "text", "score", "=note"], *(["=id", text, "-2.5", "-A1"] for text in texts)]
        csv.writer(file, **dialect).writerows(given)
    command = ["rescore", models["ngram"], f"quoting={quoting}", "--weight", 0]
    first = distlm(*command, tmp_path / "in.tsv")

    seen_by_a_spreadsheet = {cell for row in csv.reader(first.lines(), "excel-tab") for cell in row}
    for cell in seen_by_a_spreadsheet - {"-"}:
        assert not cell.startswith(tuple("=+-@")) or float(cell) < 0
    read = list(csv.reader(first.lines(), **dialect))
    assert [[cell.strip() for cell in row[:4]] for row in read] == given
    assert {row[2] for row in read[1:]} == {"-2.5"}
    (tmp_path / "out.tsv").write_text(first.out)
    assert distlm(*command, tmp_path / "out.tsv").ok().out == first.out
    lists = read_lists(Folder(tmp_path / "out.tsv").entry(), RescoreConfig(quoting=quoting == "true"))
    assert [(each.id, each.text) for each in lists.hypotheses] == [("=id", text) for text in texts]
