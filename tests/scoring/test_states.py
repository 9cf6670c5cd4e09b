"""States, against KenLM's and against whole records, and the decoders that use them."""

import copy
import gc
import itertools
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

import distlm as package
from distlm.scoring import predictors

from support import LABELS, LONG, ROOT, distlm, emissions, made_up_text, ngram, train

TEXTS = [*made_up_text(30, seed=7).splitlines(), "", "w1 martian w2", "martian"]
RELEASED = ROOT / "tests/formats/0.1.0/trained"


def start(model, bos=True, new=package.State):
    (model.BeginSentenceWrite if bos else model.NullContextWrite)(state := new())
    return state


def walk(model, text, bos=True, new=package.State):
    """Return each word's full score and the state after it."""
    state, found = start(model, bos, new), []
    for word in [*text.split(), "</s>"]:
        score = model.BaseFullScore(state, word, after := new())
        assert model.BaseScore(state, word, same := new()) == pytest.approx(score.log_prob) and same == after
        found.append((score, state := after))
    return found


def arpa(data, folder, *settings):
    distlm(
        "export", ngram(data, folder / "model", *settings), "--format", "arpa", "--out", folder / "lm.arpa"
    ).ok()
    return folder / "lm.arpa"


@pytest.mark.parametrize("source", ["model", "lm.arpa"])
@pytest.mark.parametrize("settings", [["order=4"], ["prune=[0,1,2]"], ["order=2"]], ids=" ".join)
def test_scores_and_merging_are_kenlms(data, tmp_path, source, settings):
    kenlm = pytest.importorskip("kenlm")
    theirs = kenlm.Model(str(arpa(data, tmp_path, *settings)))
    ours, pairs = package.load(tmp_path / source, share_unknown=False), set()
    for text, bos in itertools.product(TEXTS, [True, False]):
        both = zip(walk(ours, text, bos), walk(theirs, text, bos, kenlm.State), strict=True)
        for (found, own), (expected, other) in both:
            assert found == (pytest.approx(expected.log_prob, rel=1e-5), expected.ngram_length, expected.oov)
            pairs.add((own, other))
    assert 20 < len(pairs) == len({own for own, _ in pairs}) == len({other for _, other in pairs})


def assert_sums_to_the_records(model, texts, starts=(True, False)):
    for text, bos in itertools.product(texts, starts):
        found = [score for score, _ in walk(model, text, bos)]
        assert sum(each.log_prob for each in found) == pytest.approx(
            model.score_batch([text], bos)[0], rel=1e-5
        )
        if len(expected := list(model.full_scores(text, bos))) == len(found):
            assert found == [(pytest.approx(log, rel=1e-4, abs=1e-6), *rest) for log, *rest in expected]


def assert_a_batch_is_its_calls(load, texts):
    alone, together = load(), load()
    states = [state for text in texts for _, state in walk(alone, text)]
    words = random.Random(0).choices([*" ".join(texts).split(), "</s>", "a-b,c"], k=len(states))
    scores, after = together.BaseScoreBatch(states, words)
    for state, word, score, following in zip(states, words, scores, after, strict=True):
        assert alone.BaseScore(state, word, state) == pytest.approx(score, rel=1e-4, abs=1e-6)
        assert state == following
    assert together.BaseScoreBatch([], []) == ([], [])


def test_words_sum_to_their_record(any_model):
    assert_sums_to_the_records(package.load(any_model), TEXTS)
    assert_a_batch_is_its_calls(lambda: package.load(any_model), TEXTS)


@pytest.mark.parametrize("name", sorted(each.name for each in RELEASED.iterdir()))
def test_also_in_every_released_kind_of_model(name):
    texts = (ROOT / "tests/formats/text.txt").read_text().splitlines()[:6]
    starts = [True] if name == "subwords" else [True, False]  # Without a context, a word follows a space.
    assert_sums_to_the_records(package.load(RELEASED / name), [*texts, "Quite UNHEARD-of, isn't it?"], starts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "fast"),
    [
        (LONG, False),
        (LONG, True),
        (["softmax=tree"], True),
        (["model.layers=2", "model.cross_records=true"], True),
    ],
)
def test_also_in_other_networks_and_with_a_cache(data, models, tmp_path, monkeypatch, settings, fast):
    for limit in ("_MOST_STEPS", "_MOST_STATES", "_MOST_CACHED"):
        monkeypatch.setattr(predictors, limit, 20)
    train(data, tmp_path / "run", *settings, "softmax.normalizer_penalty=0.3", "train.epochs=1").ok()
    options = ["--fit", data, "--out", tmp_path / "mixed", "--cache", 6, "--weights", "binned"]
    distlm("mix", tmp_path / "run", models["ngram"], *options).ok()
    for path in (tmp_path / "run", tmp_path / "mixed"):
        model = package.load(path, fast=fast)
        assert_sums_to_the_records(model, TEXTS[-8:])
        assert list(map(model.score, TEXTS)) == pytest.approx(model.score_batch(TEXTS), rel=1e-5)
        after = list(model.full_scores("w3 w1 w3 w2"))[3][0]
        assert model.next_words("w3 w1 w3")["w2"] == pytest.approx(after, rel=1e-4)
        assert_a_batch_is_its_calls(lambda path=path: package.load(path, fast=fast), TEXTS[-8:])


@pytest.mark.slow
@pytest.mark.parametrize("splitter", ["Metaspace", "ByteLevel", "Whitespace"])
def test_a_word_is_the_sum_of_its_subwords(tmp_path, splitter):
    (tmp_path / "text").write_text(made_up_text(200))
    subwords = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    options = {"add_prefix_space": False} if splitter == "ByteLevel" else {}
    subwords.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)(**options)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, special_tokens=["[UNK]"], show_progress=False)
    subwords.train([str(tmp_path / "text")], trainer)
    subwords.save(str(tmp_path / "subwords.json"))
    settings = ["tokenizer=hf", f"tokenizer.path={tmp_path}/subwords.json"]
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "data", *settings).ok()
    model = package.load(ngram(tmp_path / "data", tmp_path / "model"))
    for text in TEXTS[:10]:
        assert sum(score.log_prob for score, _ in walk(model, text)) == pytest.approx(model.score(text))


def test_states_merge_copy_and_sort(any_model):
    model = package.load(any_model)
    first, second, third = (
        walk(model, text)[-2][1] for text in ("w5 w1 w2 w3 w1", "w7 w1 w2 w3 w1", "w1 w2")
    )
    assert first == second != third and len({first, second, third}) == 2 and first != "w1"
    assert package.State() == start(model, bos=False) != start(model)
    assert sorted([first, third]) == sorted([third, second]) and first <= second
    for copied in (copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert model.BaseScore(copied, "w2", copied) == model.BaseScore(second, b"w2", package.State())
        assert copied != first == second


def test_a_state_is_computed_once(unbroken, monkeypatch):
    model, asked = package.load(unbroken), []
    network = model._scorer.model
    compute = network.normalised_states
    monkeypatch.setattr(network, "normalised_states", lambda each: asked.append(len(each)) or compute(each))
    _, after = model.BaseScoreBatch([start(model)] * 3, ["w1", "w2", "w3"])
    model.BaseScoreBatch(after * 2, ["w1"] * 3 + ["w2"] * 3)
    model.BaseScore(after[0], "w4", package.State())
    assert asked == [1, 3]


def test_threads_share_a_model(any_model):
    model, interval = package.load(any_model), sys.getswitchinterval()

    def scores(text):
        return model.score(text), *(score.log_prob for score, _ in walk(model, text))

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(scores, TEXTS * 3))
    finally:
        sys.setswitchinterval(interval)
    assert found == [pytest.approx(scores(text)) for text in TEXTS * 3]


def test_mistakes(models, monkeypatch):
    network, counts, state = package.load(models["neural"]), package.load(models["ngram"]), package.State()
    with pytest.raises(package.UserError, match="another model"):
        counts.BaseScore(start(network), "w1", state)
    with pytest.raises(package.UserError, match="equally long"):
        counts.BaseScoreBatch([state], ["w1", "w2"])
    with pytest.raises(TypeError, match="for_pyctcdecode"):
        counts.BaseScore(state, "w1", object())
    assert counts.score("w1", np.True_, np.True_) == counts.score("w1", 2, 2) == counts.score("w1")
    with pytest.raises(TypeError, match="not int"):
        counts.BaseScore(state, 5, state)
    with pytest.raises(package.UserError, match="infer_unknown"):
        start(package.load(models["neural"], infer_unknown=True))
    assert all(counts.BaseFullScore(state, word, state).oov for word in ("", "w1 w2", "<s>", "<unk>"))
    monkeypatch.setitem(sys.modules, "pyctcdecode", None)
    with pytest.raises(package.UserError, match="--no-deps pyctcdecode"):
        counts.for_pyctcdecode(LABELS)


@pytest.mark.slow
def test_pyctcdecode_gives_kenlms_transcripts(data, unbroken, tmp_path):
    pytest.importorskip("kenlm")
    build, file = pytest.importorskip("pyctcdecode").build_ctcdecoder, arpa(data, tmp_path, "order=3")
    heard = [emissions(text, seed, noise=3) for seed, text in enumerate(TEXTS[:6])]
    for options in ({}, {"alpha": 0.9, "beta": 0.5, "lm_score_boundary": False, "unigrams": ["w1", "w2"]}):
        theirs, ours = (
            build(LABELS, str(file), **options),
            package.load(file).for_pyctcdecode(LABELS, **options),
        )
        for each in heard:
            found, expected = (decoder.decode_beams(each, beam_width=16) for decoder in (ours, theirs))
            assert [beam[0] for beam in found] == [beam[0] for beam in expected]
            assert [beam[-1] for beam in found] == pytest.approx([beam[-1] for beam in expected], abs=1e-3)

    def words_right(decoder):
        found = (decoder.decode(each, beam_width=16).split() for each in heard)
        return sum(len(set(words) & set(text.split())) for words, text in zip(found, TEXTS, strict=False))

    assert words_right(package.load(unbroken).for_pyctcdecode(LABELS)) > words_right(build(LABELS))


@pytest.mark.slow
def test_pyctcdecode_may_spell_in_capitals_for_a_model_that_lowers_them(data, tmp_path):
    pytest.importorskip("pyctcdecode")
    distlm("prepare", data.parent / "text.txt", "--out", tmp_path / "data", "tokenizer.lowercase=true").ok()
    model, heard = package.load(ngram(tmp_path / "data", tmp_path / "model")), emissions(TEXTS[0], 0, noise=3)
    capitals = model.for_pyctcdecode([each.upper() for each in LABELS])
    assert capitals.decode(heard) == model.for_pyctcdecode(LABELS).decode(heard).upper()


def test_pyctcdecode_warns_only_if_its_labels_miss_many_words(unbroken, monkeypatch):
    pytest.importorskip("pyctcdecode")
    model = package.load(unbroken)
    said, words = [], [f"w{number}" for number in range(10)]
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *values: said.append(text % values))
    model.for_pyctcdecode(LABELS, [*words, "!?#$%&()*+,-./"])
    assert not any("labels" in each for each in said)
    model.for_pyctcdecode(LABELS, [*words, *"ÄÖÜßéèàçñø"])
    assert any("cannot spell 50% of the words, such as 'Ä'" in each for each in said)


@pytest.mark.slow
def test_flashlight_gives_kenlms_transcripts(data, tmp_path):
    text = pytest.importorskip("flashlight.lib.text.decoder")
    kenlm = pytest.importorskip("flashlight.lib.text.decoder.kenlm")
    from flashlight.lib.text.dictionary import Dictionary

    file, spellings = arpa(data, tmp_path, "order=3"), [f"w{number}" for number in range(120)]
    words = Dictionary([*spellings, "<unk>"])

    def transcripts(model):
        lexicon, root = text.Trie(len(LABELS), 1), model.start(False)
        for index, word in enumerate(spellings):
            lexicon.insert([*map(LABELS.index, word), 1], index, model.score(root, index)[1])
        lexicon.smear(text.SmearingMode.MAX)
        options = text.LexiconDecoderOptions(30, 10, 25, 2, 0, -np.inf, 0, False, text.CriterionType.CTC)
        decoder = text.LexiconDecoder(options, lexicon, model, 1, 0, len(spellings), [], False)
        del model  # The decoder must keep it.
        gc.collect()
        for seed, line in enumerate(TEXTS[:8]):
            heard = emissions(f"{line} ", seed, noise=3)
            best = decoder.decode(heard.ctypes.data, *heard.shape)[0]
            yield [spellings[each] for each in best.words if each >= 0], pytest.approx(best.score, abs=1e-3)

    expected = list(transcripts(kenlm.KenLM(str(file), words)))
    found = [(line, score.expected) for line, score in transcripts(package.load(file).for_flashlight(words))]
    assert found == expected and all(line for line, _ in found)
