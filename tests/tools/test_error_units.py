"""An error rate counts words, or characters where a script has no spaces, however a decoder marks them."""

import pytest

from support import distlm, ngram


@pytest.fixture
def rates(models, tmp_path):
    def run(hypotheses, references, model=models["ngram"]):
        lines = [
            f"{at} ||| {text} ||| -{rank}"
            for at, some in enumerate(hypotheses)
            for rank, text in enumerate(some)
        ]
        (tmp_path / "lists").write_text("\n".join(lines))
        (tmp_path / "references").write_text("\n".join(references))
        options = ["--references", tmp_path / "references", "--weight", 100, "--json"]
        return distlm("rescore", model, tmp_path / "lists", *options).json()

    return run


@pytest.mark.parametrize(
    ("hypothesis", "reference", "errors", "units", "unit"),
    [
        ("海鸥飞过港囗", "海鸥飞过港口", 1, 6, "character"),
        ("海鸥 飞过 港 口", "海鸥 飞 过 港口", 0, 6, "character"),
        ("かもめか\u3099飛ぶ", "かもめが飛ぶ", 0, 6, "character"),
        ("我用 pithon 写", "我用python写", 1, 4, "character"),
        ("นกบิน", "นกกิน", 1, 5, "character"),
        ("ｺｰﾋｰ\u3000を15。", "コーヒーを15。", 0, 7, "character"),
        ("the Ġcaf Ã© Ġis", "the café is", 0, 3, "word"),
        ("s e a g u l l s | c i r c l i n g", "seagulls circling", 0, 2, "word"),
        ("Ġorġ mar id-dar", "Ġorġ mar il-bajja", 1, 3, "word"),
        ("home | about us", "home | about me", 1, 4, "word"),
        ("the 港 of Kobe", "the 港 at Kobe", 1, 4, "word"),
        ("갈매기가 난다", "갈매기는 난다", 1, 2, "word"),
    ],
)
def test_units(rates, hypothesis, reference, errors, units, unit):
    found = rates([[hypothesis]], [reference])
    assert (found["wer"], found["words"], found["unit"]) == (errors / units, units, unit)


@pytest.mark.parametrize(
    "pieces",
    [
        "w@@ 1 w2 w@@ 3",
        "▁w 1 ▁w2 ▁w 3",
        "w ##1 w2 w ##3",
        "w 1 Ġw2 Ġw 3",
        "w 1</w> w2</w> w 3</w>",
        "w 1 | w 2 | w 3 |",
    ],
)
def test_subwords_are_joined_for_the_rate_and_for_a_model_of_words(rates, pieces):
    for hypothesis, reference in (pieces, "w1 w2 w3"), ("w1 w2 w3", pieces):
        found = rates([[hypothesis]], [reference])
        assert (found["wer"], found["words"]) == (0, 3)
        assert found["oov_rate"] == rates([["w1 w2 w3"]], ["w1 w2 w3"])["oov_rate"]


def test_a_model_of_pieces_scores_the_pieces(rates, tmp_path):
    (tmp_path / "text").write_text("the gu@@ ll fl@@ ies\n" * 3)
    whole = ["tokenizer=whitespace", "split.valid=0", "split.test=0"]
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "data", *whole).ok()
    model = ngram(tmp_path / "data", tmp_path / "model")
    found = rates([["the fl@@ ll gu@@ ies", "the gu@@ ll fl@@ ies"]], ["the gull flies"], model)
    assert (found["wer_before"], found["wer"], found["oov_rate"]) == (2 / 3, 0, 0)
