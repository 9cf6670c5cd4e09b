"""The warnings about case and punctuation, and the folding that they offer."""

import random

import pytest

import distlm as package

from support import distlm, ngram

PROSE = ["We flew to London, and it rained.", "The plane wasn't late.", "It cost 3.5 pounds, we think."]
PLAIN = ["we flew to london and it rained", "the plane wasn't late", "it cost 3.5 pounds we think"]
SPACED = ["we flew to london , and it rained .", "the plane wasn't late .", "it cost 3.5 pounds , we think ."]
UPPER = [line.upper() for line in PLAIN]
JOINED = [line.lower() for line in PROSE]
NO_SPLITS = ["split.valid=0", "split.test=0"]
TEXTS = {
    "prose": (PROSE,),
    "lowered": (PROSE, "tokenizer.lowercase=true"),
    "plain": (PLAIN,),
    "spaced": (SPACED, "tokenizer=whitespace"),
    "upper": (UPPER, "tokenizer=whitespace"),
}


@pytest.fixture(scope="module")
def styled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("styles")
    for name, (lines, *settings) in TEXTS.items():
        (folder / "text").write_text("\n".join(random.Random(0).choices(lines, k=60)))
        distlm("prepare", folder / "text", "--out", folder / f"{name}-data", *NO_SPLITS, *settings).ok()
        ngram(folder / f"{name}-data", folder / name, "order=2")
    return folder


def rescore(model, texts, *options):
    lists = model.parent / "lists"
    lists.write_text("".join(f"{at} ||| {text} ||| ||| 0\n" for at, text in enumerate(texts)))
    return distlm("rescore", model, lists, "--weight", 1, "--penalty", 100, *options).ok()


@pytest.mark.parametrize(
    ("model", "texts", "options", "as_seen"),
    [
        ("prose", PROSE, [], PROSE),
        ("lowered", PROSE, [], JOINED),
        ("plain", PLAIN, [], PLAIN),
        ("plain", UPPER, ["--fold-case"], PLAIN),
        ("upper", PLAIN, ["--fold-case"], UPPER),
        ("plain", JOINED, ["--fold-punctuation"], PLAIN),
        ("spaced", JOINED, ["--fold-punctuation"], SPACED),
        ("plain", PROSE, ["--fold-case", "--fold-punctuation"], PLAIN),
    ],
)
def test_the_offered_folding_gives_the_models_own_text(styled, model, texts, options, as_seen):
    warnings = rescore(styled / model, texts * 5).err.splitlines()[1:]
    assert [line.split("; try ")[1] for line in warnings] == options
    result, scorer = rescore(styled / model, texts * 5, *options), package.load(styled / model)
    assert result.err.startswith("0.0% of") and "warning" not in result.err
    for line, text, seen in zip(result.lines(), texts, as_seen, strict=False):
        _, written, _, total = line.split(" ||| ")
        assert written == text
        assert float(total) == pytest.approx(scorer.score(seen) + 100 * len(text.split()), abs=1e-5)


def test_a_cased_model_gets_its_usual_spellings_but_cannot_get_punctuation(styled):
    assert "try --fold-case" in rescore(styled / "prose", PLAIN * 5).err
    result = rescore(styled / "prose", ["FLEW to london <unk>"] * 20, "--fold-case", "--fold-punctuation")
    expected = package.load(styled / "prose").score("flew to London <unk>")
    assert float(result.lines()[0].split()[-3]) == pytest.approx(expected, abs=1e-5)
    assert "a model of text without punctuation" in result.err and "try" not in result.err


@pytest.mark.parametrize("texts", [[""], ["it rained"], ["...", "\\ ] ^ -"]])
def test_a_few_words_are_no_evidence_and_can_be_folded(styled, texts):
    assert "warning" not in rescore(styled / "prose", texts, "--fold-case", "--fold-punctuation").err


def test_references_with_other_punctuation_are_reported(styled):
    for references, is_reported in ((PLAIN, False), (UPPER, False), (JOINED, True)):
        (styled / "truth").write_text("\n".join(references * 5))
        result = rescore(styled / "plain", PLAIN * 5, "--references", styled / "truth")
        assert ("the lists and the references differ" in result.err) == is_reported
