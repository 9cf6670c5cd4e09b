import csv
import itertools
import random

import pytest

import distlm as package
from distlm.network.softmax.exact import ExactSoftmax
from distlm.scoring.rescoring import edit_distance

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
    distlm("rescore", unbroken, moses(tmp_path / "a", hypotheses)).ok()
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
        return distlm("rescore", models["ngram"], tmp_path / name, *options)

    rescore("a", "0 ||| w1 ||| f ||| 1\n0\tw2\t1").refused("line 2", "format=tsv")
    rescore("a", "0 ||| w1 ||| f ||| nan").refused("line 1", "'nan'")
    rescore("a", "\n").refused("no hypothesis")
    rescore("a.tsv", "0\tw1\t-1").refused("header", "'text'")
    rescore("a.tsv", "id\ttext\n0\tw1").refused("score")
    rescore("a.tsv", "id\ttext\tscore\n0\tw1\t-1,5").refused("row 1", "'-1,5'")
    two = "0 ||| w1 ||| f ||| 1\n1 ||| w1 ||| f ||| 1\n1 ||| w2 ||| f ||| 2"
    rescore("a", two, "--tune").refused("--references")
    for references, words in (("w1", "1 references for 2"), ("0\tw1", "id '1'"), ("0\tw1\n0\tw2", "twice")):
        (tmp_path / "truth").write_text(references)
        rescore("a", two, "--references", tmp_path / "truth").refused(words)
    assert "negate costs" in rescore("a", two).ok().err


def test_references_may_start_with_ids_and_a_skipped_hypothesis_is_reported(models, tmp_path):
    (tmp_path / "lists").write_bytes(b"u1 ||| w1 w2 ||| ||| 0\nu2 ||| w3 ||| ||| 0\nu2 ||| \xe9 ||| ||| 9\n")
    (tmp_path / "truth").write_text("u2 w3\nu1 w1 w2\n")
    options = ["--references", tmp_path / "truth", "--json", "skip_bad=true"]
    result = distlm("rescore", models["ngram"], tmp_path / "lists", *options)
    assert (result.json()["wer"], result.json()["words"]) == (0, 3)
    assert "skipped 1 bad record" in result.err
