import json
import math
import random
import shutil
import statistics

import pyarrow.parquet as pq
import pytest
import torch

from distlm.data.dataset import Dataset
from distlm.scoring.evaluation import evaluate, read_evaluations
from distlm.scoring.models import Unigram
from distlm.store.folder import Folder

from support import distlm, made_up_text, ngram, stored_network, train


def test_a_file_scores_as_the_plain_network_does_word_by_word(data, unbroken, tmp_path):
    text = made_up_text(70, seed=3) + "\n \nw1 martian </s> w2\n"
    (tmp_path / "text").write_bytes(text.encode("utf-16"))
    ids = {word: id for id, word in enumerate(pq.read_table(data / "vocabulary.parquet")["word"].to_pylist())}
    del ids["</s>"]
    network, scores, normalisers = stored_network(unbroken), [], []
    for words in filter(None, map(str.split, text.splitlines())):
        context = [len(ids) + 1] * 2
        for target in [*(ids.get(word, 1) for word in words), 0]:
            scores.append((target, network(torch.tensor([context])).log_softmax(1)[0, target].item()))
            normalisers.append(network(torch.tensor([context])).logsumexp(1).item())
            context = [target, context[0]]
    known = [score for target, score in scores if target != 1]
    spelled = [word for word in text.split() if word not in ids]
    bits = -sum(score for _, score in scores) / math.log(2) + math.log2(257) * len(" ".join(spelled) + " ")
    bits += len(spelled) * math.log2(pq.read_table(data / "vocabulary.parquet")["count"][1].as_py())
    size = sum(len(line.strip()) + 1 for line in text.splitlines() if line.strip())
    perplexity = pytest.approx(math.exp(-sum(score for _, score in scores) / len(scores)), rel=1e-5)
    assert distlm("eval", unbroken, tmp_path / "text", "encoding=utf-16", "--json").json() == {
        "cross_records": False,
        "perplexity": perplexity,
        "perplexity_alone": perplexity,
        "bits_per_byte": pytest.approx(bits / size, rel=1e-5),
        "perplexity_excluding_oov": pytest.approx(math.exp(-sum(known) / len(known)), rel=1e-5),
        "tokens": len(scores),
        "oov": len(scores) - len(known),
        "log_normalizer_mean": pytest.approx(statistics.mean(normalisers), abs=1e-5),
        "log_normalizer_std": pytest.approx(statistics.pstdev(normalisers), abs=1e-5),
    }


def test_a_copied_model_needs_nothing_else_and_counts_as_the_manifest_does(data, unbroken, tmp_path):
    model = shutil.copytree(unbroken / "best", tmp_path / "model")
    found = distlm("eval", model, data, "--json").json()
    split = json.loads((data / "manifest.json").read_text())["splits"]["test"]
    assert (found["tokens"], found["oov"]) == (split["tokens"], split["oov"])
    assert f"perplexity {found['perplexity']:.2f}" in distlm("eval", unbroken, data).ok().out


@pytest.mark.slow
def test_a_run_means_its_latest_weights_until_there_is_a_best(data, tmp_path):
    scores = []
    for step in (5, 50):
        train(data, tmp_path, f"train.max_steps={step}").ok()
        scores.append(distlm("eval", tmp_path, data, "--json").json()["perplexity"])
    assert not (tmp_path / "best").exists()
    assert scores[1] < 0.8 * scores[0]


def test_the_unigram_has_the_entropy_of_its_counts(data):
    dataset = Dataset(Folder(data))
    shares = dataset.vocabulary().counts / dataset.tokens("train")
    found = evaluate(Unigram(dataset.vocabulary()), dataset.split("train", 2)).perplexity
    assert found == pytest.approx(math.exp(-sum(share * math.log(share) for share in shares)), rel=1e-3)


def test_mistakes_get_one_line(data, unbroken, tmp_path):
    (tmp_path / "text").write_text(made_up_text(100, seed=1))
    (tmp_path / "blank").write_text("\n")
    distlm("prepare", tmp_path / "text", "--out", tmp_path / "data").ok()
    distlm("eval", unbroken, tmp_path / "data").refused("another vocabulary", "text file")
    distlm("eval", unbroken, tmp_path / "absent").refused("absent", "does not exist")
    distlm("eval", unbroken, tmp_path / "blank").refused("no text")
    distlm("eval", unbroken, data, "--split", "dev").refused("dev", "valid")
    distlm("eval", data, unbroken).refused("not a distlm model folder")
    distlm("eval", tmp_path / "absent", data).refused("absent", "does not exist")
    model = shutil.copytree(unbroken / "best", tmp_path / "model")
    next(model.glob("*/output-*")).write_bytes(b"")
    distlm("eval", model, data).refused("output-", "damaged")


def test_several_models_on_several_texts(data, models, tmp_path):
    (tmp_path / "text").write_text("w1 w10 w73\n")
    distlm("export", models["ngram"], "--format", "arpa", "--out", tmp_path / "arpa.gz").ok()
    places, texts = [models["neural"], tmp_path / "arpa.gz", models["mixture"]], [tmp_path / "text", data]
    found = distlm("eval", *places, *texts, "--json").json_lines()
    assert found == [
        {"model": str(place), "text": str(text), **distlm("eval", place, text, "--json").json()}
        for place in places
        for text in texts
    ]
    assert len(distlm("eval", *places, *texts).lines()) == 7
    distlm("eval", places[0], data, places[2]).refused("models first")
    distlm("eval", places[0], data, tmp_path / "absent").refused("does not exist")


def trigram(folder, text, *settings):
    folder.mkdir()
    (folder / "text").write_text(text)
    whole = "split.valid=0", "split.test=0", "vocab.min_count=1"
    distlm("prepare", folder / "text", "--out", folder / "data", *whole, *settings).ok()
    return ngram(folder / "data", folder / "model", "order=3")


@pytest.mark.parametrize("seed", range(3))
def test_a_file_its_prepared_data_and_its_records_have_the_same_bits(data, models, tmp_path, seed):
    draw, file = random.Random(seed), tmp_path / "text"
    extras = ["", "", "", " <unk>", " ξένος", " naïve,", "\u00a0 ", " </s>", " 北京"]
    lines = [line + draw.choice(extras) for line in made_up_text(50, seed=seed + 20).splitlines()] + ["", " "]
    draw.shuffle(lines)
    file.write_text("\n".join(lines) + "\n")
    (tmp_path / "train").write_text(made_up_text(20, seed=9))
    settings = ["--test", file, "split.valid=0", f"vocab.source={data}"]
    distlm("prepare", tmp_path / "train", "--out", tmp_path / "data", *settings).ok()
    sizes = [len(line.removesuffix("</s>").strip().encode()) + 1 for line in lines if line.strip()]
    for sharing in ("--share-unknown", "--no-share-unknown"):
        rates = [row["bits_per_byte"] for row in distlm("score", models["ngram"], file, sharing).json_lines()]
        expected = statistics.fmean(list(filter(None, rates)), sizes)
        found = distlm("eval", models["ngram"], file, tmp_path / "data", "--json").json_lines()
        assert [row["bits_per_byte"] for row in found] == pytest.approx([expected] * 2)


@pytest.mark.slow
def test_a_tiny_vocabulary_has_the_lower_perplexity_and_ranks_last(tmp_path):
    text = made_up_text(300)
    full, tiny = trigram(tmp_path / "full", text), trigram(tmp_path / "tiny", text, "vocab.max_size=5")
    folded = trigram(tmp_path / "folded", text, "tokenizer.fold_digits=true")
    (tmp_path / "text").write_text(made_up_text(100, seed=1))
    of_tiny, of_full = distlm("eval", tiny, full, tmp_path / "text", "--json").json_lines()
    assert of_tiny["oov"] > of_tiny["tokens"] / 2 and of_tiny["perplexity"] < of_full["perplexity"]
    header, *rows = distlm("eval", folded, tiny, full, tmp_path / "text").lines()
    assert [row.split()[0] for row in rows] == [str(full), str(tiny), str(folded)]
    assert "ranked apart" in header and rows[2].endswith("digits")
    assert f" {of_full['bits_per_byte']:.3f} " in rows[0]


def test_a_model_of_a_few_sentences_may_meet_another_subject(tmp_path):
    known = "the cat sat on the mat\nthe dog sat by the door\na bird sang in a tree\nrain fell all night\n"
    (tmp_path / "text").write_text("prices rose sharply while wages stayed flat in most regions\n" * 4)
    assert distlm("eval", trigram(tmp_path / "few", known), tmp_path / "text", "--json").json()["oov"] == 36


@pytest.mark.parametrize("foreign", [str.upper, lambda line: line.replace("w", "λ").replace(" ", " , . ")])
def test_mostly_unknown_text_is_refused_whatever_its_punctuation(tmp_path, foreign):
    model = trigram(tmp_path / "own", made_up_text(300).replace("\n", " , .\n"))
    (tmp_path / "text").write_text(foreign(made_up_text(40, seed=1)))
    result = distlm("eval", model, tmp_path / "own/text", tmp_path / "text", "--json")
    result.refused("mostly unknown", "knows 0 of", "language", "case", "'w0'")
    assert not result.out
    settings = ["--test", tmp_path / "text", "split.valid=0", f"vocab.source={model}"]
    distlm("prepare", tmp_path / "own/text", "--out", tmp_path / "data", *settings).ok()
    distlm("eval", model, tmp_path / "data").refused("the test split", "mostly unknown")


def test_words_are_refused_by_an_arpa_file_of_subwords(tmp_path):
    unigrams = ["-4\t<unk>", "-99\t<s>", *(f"-0.6\t{piece}" for piece in ("</s>", "▁blue", "▁jay", "s"))]
    lines = ["\\data\\", "ngram 1=6", "", "\\1-grams:", *unigrams, "", "\\end\\"]
    (tmp_path / "model.arpa").write_text("\n".join(lines) + "\n")
    (tmp_path / "text").write_text("blue jays\n" * 3)
    distlm("eval", tmp_path / "model.arpa", tmp_path / "text").refused("subwords", "▁blue")
    for out in ([], ["--out", tmp_path / "out"]):
        assert (
            distlm("score", tmp_path / "model.arpa", tmp_path / "text", *out).ok().err.count("subwords") == 1
        )


def test_a_cache_is_ranked_with_each_record_alone(data, models, tmp_path):
    distlm("mix", models["ngram"], "--cache", 50, "--fit", data, "--out", tmp_path / "cached").ok()
    (tmp_path / "text").write_text("w9 w2 w8 w5 w1\n" * 30)
    command = ["eval", tmp_path / "cached", tmp_path / "text"]
    both, apart = (distlm(*command, "--json", f"cross_records={each}").json() for each in (True, False))
    scored = distlm("score", *command[1:], "--no-share-unknown").json_lines()[0]
    assert both["perplexity"] < both["perplexity_alone"] == pytest.approx(scored["perplexity"])
    assert apart["perplexity"] == pytest.approx(both["perplexity_alone"])
    assert [both["bits_per_byte"], apart["bits_per_byte"]] == pytest.approx([scored["bits_per_byte"]] * 2)
    assert f"{both['perplexity_alone']:.2f} with each record alone" in distlm(*command).out
    _, first, second = distlm("eval", tmp_path / "cached", models["ngram"], tmp_path / "text").lines()
    assert first.startswith(str(models["ngram"]))
    assert second.split()[3:6:2] == [f"{both[key]:.2f}" for key in ("perplexity", "perplexity_alone")]


def test_a_run_finds_its_own_data_or_says_that_it_has_moved(data, unbroken, models, tmp_path):
    own, run = shutil.copytree(data, tmp_path / "data"), tmp_path / "run"
    train(own, run, "train.max_steps=2").ok()
    (tmp_path / "text").write_text("quite other words\n" * 20)
    distlm("eval", run, tmp_path / "text").refused("mostly unknown")
    assert read_evaluations(Folder(run)) == []
    for split in ([], ["--split", "valid"]):
        assert distlm("eval", run, *split).ok().out == distlm("eval", run, data, *split).out
    rows = [line.split()[:2] for line in distlm("eval", run, unbroken).lines()[1:]]
    assert rows == [[str(unbroken), str(data)], [str(run), str(own)]]
    distlm("eval", run, models["ngram"]).refused("not a run", "DATA")
    shutil.rmtree(own)
    distlm("eval", run).refused("has moved", "DATA")
