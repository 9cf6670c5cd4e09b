"""Each model against its textbook definition, written with dictionaries."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest

from distlm.data.dataset import Dataset
from distlm.ngram.estimation import plan
from distlm.ngram.estimation.clustering import Exchange
from distlm.ngram.model import NgramModel
from distlm.ngram.trie import count_bigrams
from distlm.scoring.loading import open_model
from distlm.store.folder import Folder

from support import (
    assert_normalised,
    distlm,
    log_probs,
    made_up_text,
    manifest,
    ngram,
    perplexity,
    records,
    shared_data,
    train,
    vocabulary,
)

SMOOTHINGS = ["kneser_ney", "interpolated", "classes", "katz", "additive"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """With rare words, and words that training never saw."""
    folder = tmp_path_factory.mktemp("wide")
    (folder / "text").write_text(made_up_text(400, words=700))
    settings = ["vocab.count_on=all", "vocab.min_count=1", "split.valid=0.2", "split.test=0.1"]
    distlm("prepare", folder / "text", "--out", folder / "data", *settings).ok()
    return folder / "data"


def ngrams(data, split, order):
    """Each token after its context, which is shorter at a record's start."""
    for record in records(data, split):
        words = ("<s>", *record.split(), "</s>")
        yield from (words[max(0, end - order) : end] for end in range(2, len(words) + 1))


def followers(data, order):
    found = defaultdict(Counter)
    for each in ngrams(data, "train", order):
        for start in range(len(each)):
            found[each[start:-1]][each[-1]] += 1
    return found


def assert_scores(model, data, order, probability):
    expected = [math.log(probability(each[:-1], each[-1])) for each in ngrams(data, "test", order)]
    assert log_probs(model, data) == pytest.approx(expected, abs=1e-4)


def counts_of_counts(table, length):
    return Counter(
        count for context, its in table.items() if len(context) == length for count in its.values()
    )


@pytest.mark.parametrize(("order", "prune"), [(1, [0]), (3, [0, 0, 0]), (3, [0, 1, 2])])
def test_kneser_ney(wide, tmp_path, order, prune):
    table, size, seen = defaultdict(Counter), len(vocabulary(wide)), followers(wide, order)
    for context, its in seen.items():
        if len(context) == order - 1 or context[:1] == ("<s>",):
            table[context] = its
        if context:
            table[context[1:]].update(its.keys())
    discounts = []
    for n in (counts_of_counts(table, length) for length in range(order)):
        discounts.append([0, *(r - (r + 1) * n[1] / (n[1] + 2 * n[2]) * n[r + 1] / n[r] for r in (1, 2, 3))])

    def probability(context, word):
        lower = probability(context[1:], word) if context else 1 / size
        if not (its := table.get(context)):
            return lower
        taken = Counter({each: discounts[len(context)][min(count, 3)] for each, count in its.items()})
        taken |= {each: count for each, count in its.items() if seen[context][each] <= prune[len(context)]}
        return (its[word] - taken[word] + taken.total() * lower) / its.total()

    assert_scores(ngram(wide, tmp_path, f"order={order}", f"prune={prune}"), wide, order, probability)


def test_additive(wide, tmp_path):
    table, size = followers(wide, 3), len(vocabulary(wide))
    model = ngram(wide, tmp_path, "smoothing=additive", "delta=0.1")
    assert_scores(model, wide, 3, lambda at, word: (table[at][word] + 0.1) / (table[at].total() + 0.1 * size))


def test_katz(wide, tmp_path):
    table, words = followers(wide, 2), list(vocabulary(wide))
    known = [counts_of_counts(table, length) for length in range(2)]

    def kept(r, n):
        common = 6 * n[6] / n[1]
        ratio = ((r + 1) * n[r + 1] / n[r] / r - common) / (1 - common)
        return r if r > 5 else r * ratio if 0 < ratio < 1 else r - 0.5

    def distribution(context, lower):
        its = table[context]
        total = its.total() + (min(its.values(), default=6) > 5)
        seen = {word: kept(count, known[len(context)]) / total for word, count in its.items()}
        weight = (1 - sum(seen.values())) / sum(lower[word] for word in words if word not in seen)
        return {word: seen.get(word, weight * lower[word]) for word in words}

    unigram = distribution((), dict.fromkeys(words, 1 / len(words)))
    model = ngram(wide, tmp_path, "smoothing=katz", "order=2")
    assert_scores(model, wide, 2, lambda context, word: distribution(context, unigram)[word])


def test_interpolated(wide, tmp_path):
    table, size = followers(wide, 3), len(vocabulary(wide))

    def bin_of(context):
        return math.ceil(-math.log((1 + table[context].total()) / table[()].total()))

    def frequencies(context, word):
        found = [1 / size]
        for length in range(3):
            its = table[context[-length:] if length else ()]
            found.append(its[word] / its.total() if its else found[-1])
        return np.array(found)

    held_out = [(bin_of(each[:-1]), frequencies(each[:-1], each[-1])) for each in ngrams(wide, "valid", 3)]
    weights = defaultdict(lambda: np.full(4, 0.25))
    for _ in range(5):
        sums = defaultdict(lambda: np.full(4, 0.25))
        for q, parts in held_out:
            sums[q] += weights[q] * parts / (weights[q] @ parts)
        weights.update({q: each / each.sum() for q, each in sums.items()})
    model = ngram(wide, tmp_path, "smoothing=interpolated")
    assert_scores(model, wide, 3, lambda context, word: weights[bin_of(context)] @ frequencies(context, word))


def test_exchange_ends_where_no_single_move_makes_the_text_likelier(data):
    dataset = Dataset(Folder(data))
    ids = np.concatenate([each.targets for each in dataset.split("train", 2)])

    def likelihood(classes):
        pairs, singles = np.bincount(np.roll(classes[ids], 1) * 7 + classes[ids]), np.bincount(classes[ids])
        return sum(n * math.log(n) for n in pairs if n) - 2 * sum(n * math.log(n) for n in singles if n)

    exchange = Exchange(*count_bigrams(dataset), 7)
    scores = [likelihood(exchange.classes)]
    while len(scores) < 30 and exchange.make_pass():
        scores.append(likelihood(exchange.classes))
    assert scores == sorted(scores) and scores[-1] > scores[0] + 50
    for word in np.flatnonzero(exchange.classes > 2):
        for other in range(3, 7):
            moved = exchange.classes.copy()
            moved[word] = other
            assert likelihood(moved) <= scores[-1] + 1e-6


def test_classes_find_the_parts_of_a_sentence(tmp_path):
    random = np.random.RandomState(0)
    lines = (" ".join(f"{part}{random.randint(8)}" for part in "abc") for _ in range(600))
    (tmp_path / "text").write_text("\n".join(lines))
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "data").ok()
    model = ngram(tmp_path / "data", tmp_path / "model", "smoothing=classes", "classes=6")
    opened = open_model(Folder(model))
    assert isinstance(opened, NgramModel)
    found = {
        (word[0], group)
        for word, group in zip(vocabulary(tmp_path / "data"), opened.groups.ids[:-1], strict=True)
    }
    assert len(found) == len({group for _, group in found}) == 5
    assert perplexity(model, tmp_path / "data") == pytest.approx(8 ** (3 / 4), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_every_model_sums_to_one(wide, data, tmp_path, smoothing):
    for name, source in {"wide": wide, "narrow": data}.items():
        assert_normalised(ngram(source, tmp_path / name, f"smoothing={smoothing}", "classes=20"), source)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_also_on_four_lines_at_any_order(tmp_path, seed):
    random = np.random.RandomState(seed)
    words = ["a", "<unk>", "b", "c", "d"][: seed + 1 + (seed > 2)]
    text = tmp_path / "text"
    text.write_text(
        "\n".join(" ".join(random.choice(words, random.randint(1, 2 + 6 * seed))) for _ in range(4))
    )
    (tmp_path / "valid").write_text("a a b")
    options = ["--valid", tmp_path / "valid", "split.test=0", "vocab.min_count=1"]
    distlm("prepare", text, "--out", tmp_path / "data", *options).ok()
    for smoothing in SMOOTHINGS:
        for order in (1, 2, 7):
            settings = f"smoothing={smoothing}", f"order={order}"
            assert_normalised(
                ngram(tmp_path / "data", tmp_path / "".join(settings), *settings), tmp_path / "data"
            )


@pytest.mark.slow
def test_kneser_ney_has_kenlms_perplexities_on_brown(tmp_path):
    distlm("prepare", "--corpus", "brown", shared_data("brown-nltk.zip"), "--out", tmp_path / "data").ok()
    for order, expected in {3: (332.69, 309.28), 4: (330.61, 307.28), 5: (330.04, 306.74)}.items():
        model = ngram(tmp_path / "data", tmp_path / str(order), f"order={order}")
        found = [perplexity(model, tmp_path / "data", "--split", split) for split in ("valid", "test")]
        assert found == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_mistakes_get_one_line_and_write_nothing(data, tmp_path, monkeypatch):
    model, out = ngram(data, tmp_path / "model"), tmp_path / "out"
    distlm("ngram", data, "--out", model).refused("already has", "--out")
    distlm("ngram", data, "--out", data).refused("already has")
    distlm("ngram", data, "--out", out, "smoothing=kn").refused("kneser_ney")
    train(data, out, f"train.init_from={model}").refused("ngram family")
    (tmp_path / "text").write_text("a b a")
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "tiny", "split.valid=0", "split.test=0").ok()
    distlm("ngram", tmp_path / "tiny", "--out", out, "smoothing=interpolated").refused("no validation split")
    distlm("ngram", data, "--out", out, "prune=[1,1]").refused("vocab.min_count")
    distlm("ngram", data, "--out", out, "prune=[0,2,1]").refused("do not fall")
    distlm("ngram", data, "--out", out, "prune=[0,0,1]", "order=2").refused("up to 2")
    distlm("ngram", data, "--out", out, "prune=[0,1]", "smoothing=additive").refused("cannot be pruned")
    monkeypatch.setattr(plan, "partition_tokens", lambda config: 1)
    distlm("ngram", data, "--out", out).refused("too large for memory_mib=512")
    assert not out.exists()
    (model / manifest(model)["pieces"][0]["file"]).write_bytes(b"")
    distlm("eval", model, data).refused("damaged", "restore it")
