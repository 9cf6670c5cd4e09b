"""Frames that are clear without a model must be decoded rightly with a model of that very text."""

import numpy as np
import pytest
import tokenizers

import distlm as package

from support import distlm, ngram

TEXTS = {
    "hyphens": [
        "a well-fed gull",
        "the gull is well",
        "the lighthouse-keeper's gull is well-fed",
        "a keeper fed it",
    ],
    "segmented": ["海鸥 飞 过 港口", "我们 看见 海鸥", "港口 有 灯塔"],
    "unspaced": ["海鸥今天飞过港口的灯塔", "我们今天看见海鸥", "港口有灯塔"],
    "rewritten": ["THE GULL\u2019S NEST", "ROOM 101", "THE NEST IS IN ROOM 101"],
}


def frames(line, labels):
    clear = np.eye(len(labels))
    doubt = 0.1 * clear[0] + 0.05 * clear[1] + 0.001
    rows = [row for letter in line for row in (0.85 * clear[labels.index(letter)] + doubt, clear[0] + 1e-6)]
    return np.log(rows).astype(np.float32)


@pytest.fixture(params=[*TEXTS, "subwords", "arpa"])
def heard(request, tmp_path):
    lines = TEXTS.get(request.param, TEXTS["unspaced" if request.param == "arpa" else "hyphens"])
    settings = ["tokenizer.lowercase=true", "tokenizer.fold_digits=true"]
    if request.param == "subwords":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(lines, 270, 1, show_progress=False)
        trained.save(str(tmp_path / "tokenizer.json"))
        settings = ["tokenizer=hf", f"tokenizer.path={tmp_path}"]
    (tmp_path / "text").write_text("\n".join(lines))
    whole = ["vocab.min_count=1", "split.valid=0", "split.test=0"]
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "data", *whole, *settings).ok()
    place = ngram(tmp_path / "data", tmp_path / "model", "order=3")
    if request.param == "arpa":
        distlm("export", place, "--format", "arpa", "--out", place := tmp_path / "letters.arpa").ok()
    model = package.load(place)
    return model, lines, ["", " ", *sorted(set("".join(lines)) - {" "})]


def test_pyctcdecode(heard):
    pytest.importorskip("pyctcdecode")
    model, lines, labels = heard
    decoder = model.for_pyctcdecode(labels)
    assert [decoder.decode(frames(line, labels)) for line in lines] == lines


def test_flashlight(heard):
    text = pytest.importorskip("flashlight.lib.text.decoder")
    from flashlight.lib.text.dictionary import Dictionary

    model, lines, labels = heard
    spellings = sorted({word for line in lines for word in line.replace("-", " ").split() + line.split()})
    scorer, lexicon = model.for_flashlight(Dictionary([*spellings, "<unk>"])), text.Trie(len(labels), 1)
    for index, word in enumerate(spellings):
        lexicon.insert([*map(labels.index, word), 1], index, scorer.score(scorer.start(False), index)[1])
    lexicon.smear(text.SmearingMode.MAX)
    options = text.LexiconDecoderOptions(50, 50, 25, 1, 0, -np.inf, 0, False, text.CriterionType.CTC)
    decoder = text.LexiconDecoder(options, lexicon, scorer, 1, 0, len(spellings), [], False)
    for line in lines:
        given = frames(f"{line} ", labels)
        best = decoder.decode(given.ctypes.data, *given.shape)[0]
        assert " ".join(spellings[at] for at in best.words if at >= 0) == line
