"""An encoder that sees far must compute its formula from the context alone, and never see its target."""

import numpy as np
import pytest
import torch

import distlm as package
from distlm.config.schema import ModelConfig
from distlm.data.examples import Reach, chunks_of_records, examples_at
from distlm.kernels.averages import TOTAL_WEIGHT
from distlm.model.compiled.forward import without_gradients
from distlm.model.contexts import runs_of
from distlm.scoring.loading import open_model
from distlm.store.folder import Folder
from distlm.studies.baselines import PlainNetwork

from support import LONG, assert_normalised, distlm, log_probs, ngram, perplexity, records, rows, train

V = 12
DEEP = [
    *LONG,
    "model.encoder=deep",
    "model.induction=2",
    "model.ngram_rows=3000",
    "optimizer=muon",
    "train.join_records=0.2",
]


def contexts_from(seed, order):
    random = np.random.RandomState(seed)
    tokens, span = random.randint(0, V, 600), random.choice([1, 7, 100])
    positions = (random.randint(order, 500, 150)[:, None] + np.arange(span)).ravel()[:150]
    return examples_at(tokens, positions, V, Reach(order, seed % 2 == 0)).contexts


def unpadded(context):
    words = list(context)
    while len(words) > 1 and words[-1] == words[-2] == V:
        words.pop()
    return words


@pytest.mark.parametrize("seed", range(20))
def test_runs_hold_every_context(seed):
    contexts = contexts_from(seed, 3 + seed)
    words, firsts, lasts, sizes = runs_of(contexts, V, slice(None, None, 40))
    assert [list(words[first : last + 1][::-1]) for first, last in zip(firsts, lasts, strict=True)] == list(
        map(unpadded, contexts)
    )
    assert sizes.sum() == len(contexts) and sizes.max() <= 40


def test_a_span_reads_each_word_once():
    contexts = examples_at(np.arange(1, 200), np.arange(100, 164), 999, Reach(51)).contexts
    assert len(runs_of(contexts, 999, slice(0)).words) == 50 + 63


def by_the_formula(network, context):
    encoder, words = network.hidden, network.features.weight[unpadded(context)]
    scores = encoder.word_gates(words) - encoder.log_rates.exp() * torch.arange(len(words))[:, None]
    averages = TOTAL_WEIGHT * scores.softmax(0).T @ words
    window = words[torch.arange(encoder.window).clamp(max=len(words) - 1)]
    a = encoder.layer(torch.cat([window, averages]).flatten()).tanh()
    for transform, gate in zip(encoder.transforms, encoder.gates, strict=True):
        a = a + (gate(a) - 1).sigmoid() * (transform(a).tanh() - a)
    return encoder.projection(a) + encoder.shares(a) @ averages


@pytest.mark.parametrize("seed", range(6))
def test_both_paths_give_the_formula_and_the_compiled_one_ignores_its_batch(seed):
    torch.manual_seed(seed)
    network = PlainNetwork(
        ModelConfig(order=30, features=19, hidden=11, layers=2, encoder="long", window=3), V
    )
    contexts, encode = contexts_from(seed, 30), without_gradients(network.hidden, V)

    def compiled(contexts):
        return encode(contexts, lambda words: network.features(torch.from_numpy(words)).flatten(1).detach())

    expected = torch.stack([by_the_formula(network, each) for each in contexts])
    torch.testing.assert_close(network.states(torch.from_numpy(contexts)), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(compiled(contexts), expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(compiled(contexts[::-3].copy()), compiled(contexts)[torch.arange(149, -1, -3)])


@pytest.fixture(scope="module", params=[LONG, DEEP], ids=["long", "deep"])
def far(request):
    return request.param


@pytest.fixture(scope="module")
def crossing(data, far, tmp_path_factory):
    run = tmp_path_factory.mktemp("long") / "run"
    train(data, run, *far).ok()
    return run


@pytest.fixture(scope="module")
def cached(data, crossing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cached")
    distlm(
        "mix", crossing, ngram(data, folder / "ngram"), "--fit", data, "--out", folder / "mix", "--cache", 50
    ).ok()
    return folder / "mix"


def test_changing_a_later_word_changes_no_earlier_score(cached):
    model, random = open_model(Folder(cached)), np.random.RandomState(0)
    size = len(model.vocabulary)

    def scores(ids):
        return np.concatenate(
            [model.log_probs(each) for each in chunks_of_records(ids, size, model.reach, 70)]
        )

    ids = random.randint(0, 15, 300)
    for place in random.randint(0, 290, 8):
        changed = np.concatenate([ids[:place], (ids[place:] + 1) % 15])
        np.testing.assert_allclose(scores(changed)[:place], scores(ids)[:place], rtol=1e-6)
        assert not np.allclose(scores(changed)[place + 1 :], scores(ids)[place + 1 :])


@pytest.mark.slow
def test_nothing_beats_chance_on_random_words(far, tmp_path):
    words = np.random.RandomState(0).randint(0, 20, 30_000)
    (tmp_path / "text").write_text("".join("\n" if word == 0 else f"w{word} " for word in words))
    data, run = tmp_path / "data", tmp_path / "run"
    distlm(
        "prepare", tmp_path / "text", "--out", data, "keep_blank=true", "split.valid=0", "split.test=0"
    ).ok()
    (tmp_path / "other").write_text(
        "".join("\n" if word == 0 else f"w{word} " for word in words[:9000][::-1])
    )
    distlm(
        "prepare",
        tmp_path / "text",
        "--valid",
        tmp_path / "other",
        "--out",
        tmp_path / "held",
        f"vocab.source={data}",
        "keep_blank=true",
        "split.test=0",
    ).ok()
    train(data, run, *far, "train.epochs=1", "train.join_records=0").ok()
    assert np.exp(np.mean([loss for _, loss in rows(run, "loss")])) > 19.8
    distlm("mix", run, "--cache", 100, "--fit", tmp_path / "held", "--out", tmp_path / "mix").ok()
    assert 19.8 < perplexity(tmp_path / "mix", tmp_path / "held", "--split", "valid") < 21


def test_score_ignores_neighbours_and_eval_says_which_convention_it_used(
    data, crossing, cached, unbroken, tmp_path
):
    texts = records(data, "test")
    (tmp_path / "text").write_text("\n".join(texts))
    for place in (crossing, cached):
        model = package.load(place, share_unknown=False)
        alone = [model.score(text) for text in texts]
        assert model.score_batch(texts) == pytest.approx(alone, rel=1e-6)
        crossed, apart = (
            distlm("eval", place, data, "--json", f"cross_records={each}").json() for each in (True, False)
        )
        assert (crossed["cross_records"], apart["cross_records"]) == (True, False)
        assert apart["perplexity"] == pytest.approx(10 ** (-sum(alone) / apart["tokens"]), rel=1e-6)
        assert crossed["perplexity"] != pytest.approx(apart["perplexity"], rel=1e-4)
        assert perplexity(place, tmp_path / "text") == pytest.approx(crossed["perplexity"], rel=1e-6)
        assert sum(10**each for each in model.next_words(texts[3]).values()) == pytest.approx(1, abs=1e-5)
    assert "contexts cross records" in distlm("eval", crossing, data).ok().out
    assert "each record is scored alone" in distlm("eval", unbroken, data).ok().out


def test_an_ngram_beside_a_crossing_network_stays_within_records(data, crossing, tmp_path):
    counted = ngram(data, tmp_path / "ngram", "smoothing=interpolated")
    distlm("mix", crossing, counted, "--fit", data, "--out", tmp_path / "mix", "--weights", "half").ok()
    expected = np.mean([np.exp(log_probs(part, data)) for part in (crossing, counted)], 0)
    assert np.exp(log_probs(tmp_path / "mix", data)) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "softmax", ["softmax=sampled softmax.samples=20 softmax.block=40 softmax.context_words=9", "softmax=tree"]
)
def test_it_resumes_exports_and_scores_like_any_other(data, far, tmp_path, softmax):
    train(data, tmp_path / "whole", *far, *softmax.split()).ok()
    train(data, tmp_path / "run", *far, *softmax.split(), "train.max_steps=30").ok()
    distlm("train", data, "--run", tmp_path / "run", "parallel.threads=1", "parallel.data=1").ok()
    assert rows(tmp_path / "run", "loss") == rows(tmp_path / "whole", "loss")
    distlm("export", tmp_path / "run", "--out", tmp_path / "model").ok()
    assert_normalised(tmp_path / "model", data)
    best = min(score for _, score in rows(tmp_path / "run", "valid_perplexity"))
    assert perplexity(tmp_path / "model", data, "--split", "valid") == pytest.approx(best, rel=1e-5)
    assert distlm("generate", tmp_path / "model").ok().out.strip()
    assert np.isfinite(package.load(tmp_path / "model", infer_unknown=True).score("w1 new w2 new w3"))


@pytest.mark.cluster
def test_workers_train_it_and_evaluate_its_cache_as_one_process_does(data, far, crossing, cached, tmp_path):
    train(data, tmp_path, *far, "parallel.vocab=2", "parallel.data=2").ok()
    assert dict(rows(tmp_path, "loss")) == pytest.approx(dict(rows(crossing, "loss")), rel=1e-4)
    assert perplexity(cached, data, "parallel.vocab=2", "parallel.data=2") == pytest.approx(
        perplexity(cached, data), rel=1e-5
    )
