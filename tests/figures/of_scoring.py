"""The figures of preparing, counting, scoring and filtering."""

import gzip
import json
import random
import re
import shutil
import sys
from functools import partial

import numpy as np
import psutil
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import distlm as package
from distlm.config.schema import TokenizerConfig
from distlm.data.tokenizers import Tokenizer
from distlm.data.tokens import as_records

from corpora import filter_of, five_gram, kenlm_of, kept, lmplz, novels, novels_as_tokens, public, trained
from page import UNTRACKED, figure, in_turns, rate
from support import DISTLM, LABELS, distlm, emissions, measured, perplexity

PLAIN_SCRIPT = """
import array, collections, sys
counts = collections.Counter()
for line in open(sys.argv[1]):
    counts.update(line.split())
ids = {word: number for number, (word, count) in enumerate(counts.most_common(), 2) if count >= 2}
with open(sys.argv[2], "wb") as out:
    for line in open(sys.argv[1]):
        out.write(array.array("i", [*[ids.get(word, 1) for word in line.split()], 0]))
"""
ROUNDS = 5


@figure()
def test_preparing(tmp_path):
    text, data = novels_as_tokens("train"), tmp_path / "data"
    commands = {
        "`distlm prepare tokenizer=whitespace`": [
            *DISTLM,
            "prepare",
            text,
            "--out",
            data,
            "tokenizer=whitespace",
        ],
        "A plain script of two passes": [sys.executable, "-c", PLAIN_SCRIPT, text, tmp_path / "ids"],
        "`distlm ngram`": [*DISTLM, "ngram", novels(), "--out", tmp_path / "model"],
        "KenLM's `lmplz -o 5 -S 1G`": lmplz(text, tmp_path / "arpa"),
    }
    for name, command in commands.items():
        _, took, peak, _ = measured(command)
        yield {"50 million tokens": name, "Seconds": f"{took:.0f}", "MiB, largest process": f"{peak:,.0f}"}
    shutil.move(tmp_path / "arpa", text.with_suffix(".arpa"))  # Scoring needs both models.
    if not (model := kept(f"{novels().name}-kn5")).exists():
        shutil.move(tmp_path / "model", model)


def raw_novels():
    """Return the test split with ordinary spaces and capitals, and as tokens."""
    lines = novels_as_tokens("test").read_text().splitlines()
    return [re.sub(r" ([,.;:!?])", r"\1", line.replace('" ', '"')).capitalize() for line in lines], lines


def tokens_in(lines):
    return sum(len(line.split()) + 1 for line in lines)


def private_mib():
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 2**20


def walk(model, new_state, parts):
    """Each call takes other words, because a network remembers what it has computed."""
    before, after = new_state(), new_state()
    model.BeginSentenceWrite(before)
    for word in parts.pop():
        model.BaseScore(before, word, after)
        before, after = after, before


@figure()
def test_scoring():
    import kenlm
    from pyctcdecode import Alphabet, BeamSearchDecoderCTC, LanguageModel

    fast = trained("fast", novels(), "recipe=fast", UNTRACKED)
    default = trained("default", novels(), "train.budget=100s", UNTRACKED)
    (raw, lines), places = raw_novels(), {"distlm's KN5": (five_gram(novels()), None)}
    places |= {"`recipe=fast`": (fast, True), "The default, `fast=True`": (default, True)}
    places |= {"The default, exact": (default, False)}
    pa.set_cpu_count(1)
    package.load(fast).score_batch(raw)  # This loads the libraries and the kernels.
    before, models = private_mib(), {"KenLM's KN5": (theirs := kenlm_of(novels_as_tokens("train")))}
    about = {
        "KenLM's KN5": (10 ** (-sum(map(theirs.score, lines)) / tokens_in(lines)), private_mib() - before)
    }
    words, works, sizes = " ".join(lines).split(), {}, {}
    for name, (place, is_fast) in places.items():
        before, models[name] = private_mib(), package.load(place, fast=is_fast)
        private, is_mapped = private_mib() - before, place != default
        tables = place.rglob("best/*/ngrams-*") if place == fast else place.glob("*.safetensors")
        mapped = sum(file.stat().st_size for file in tables) / 2**20 * is_mapped
        about[name] = perplexity(place, novels()), max(private, 0) + mapped
    sentences = [" ".join(re.findall(r"\b[a-z]+\b", line)[:20]) for line in lines if len(line) > 200]
    for name, model in models.items():
        count = len(lines) // 20 if "exact" in name else len(lines)
        sizes[name], texts = tokens_in(lines[:count]), (lines if model is theirs else raw)[:count]
        works[name, "call"] = lambda model=model, texts=texts: list(map(model.score, texts))
        works[name, "batch"] = works[name, "call"] if model is theirs else partial(model.score_batch, texts)
        parts = [words[1000 * at :][:1000] for at in range(ROUNDS)]
        works[name, "word"] = partial(walk, model, kenlm.State if model is theirs else package.State, parts)
        if model is theirs:
            decoder = BeamSearchDecoderCTC(Alphabet.build_alphabet(LABELS), LanguageModel(model, set(words)))
        else:
            decoder = model.for_pyctcdecode(LABELS, set(words))
        heard = [emissions(sentences[at], at, noise=2.8) for at in range(ROUNDS)]
        works[name, "decoder"] = lambda decoder=decoder, heard=heard: decoder.decode(heard.pop())
    took = in_turns(works, ROUNDS)
    for name in models:
        yield {
            "Model": name,
            "Test perplexity": f"{about[name][0]:.1f}",
            "`score_batch`, tokens/s": rate(sizes[name] / took[name, "batch"]),
            "`score`": rate(sizes[name] / took[name, "call"]),
            "`BaseScore`": rate(1000 / took[name, "word"]),
            "pyctcdecode, s": f"{took[name, 'decoder']:.2f}",
            "MiB": f"{about[name][1]:,.0f}",
        }


@figure()
def test_filtering(tmp_path):
    run, (raw, lines) = trained("fast", novels(), "recipe=fast", UNTRACKED), raw_novels()
    documents = [" ".join(raw[at : at + 10]) for at in range(0, len(raw), 10)] * 30
    content = "".join(json.dumps({"id": at, "text": text}) + "\n" for at, text in enumerate(documents))
    (file := tmp_path / "crawl.jsonl.gz").write_bytes(gzip.compress(content.encode(), 6))
    model, folders = package.load(run), (tmp_path / str(number) for number in range(100))

    def score(*options):
        distlm("score", run, file, "--out", next(folders), "workers=1", *options).ok()

    works = {
        "`score_batch`, on texts in memory": partial(model.score_batch, documents),
        "`score --out`, which writes every record": score,
        "`score --out --keep 20%`": partial(score, "--keep", "20%"),
    }
    for name, took in in_turns(works, 3).items():
        yield {"One core": name, "Tokens/s": rate(30 * tokens_in(lines) / took)}


def sources():
    """Return each source's records for training, and passages that are held out. All are written alike."""

    def lines_of(name):
        return gzip.decompress(public(name).read_bytes()).decode().splitlines()

    articles = (path.read_text() for path in sorted(public("wikipedia").rglob("wiki_*")))
    texts = {
        "Wikipedia": (line for text in articles for line in text.splitlines() if not line.startswith("<")),
        "Novels": (
            line for line in novels_as_tokens("train").read_text().splitlines()[::20] if "UNK" not in line
        ),
        "Europarl": lines_of("europarl/english.txt.gz"),
        "Brown": [line for split in ("train", "valid", "test") for line in lines_of(f"brown/{split}.txt.gz")],
    }
    tokenizer, found = Tokenizer.configured(TokenizerConfig(lowercase=True)), {}
    for name, lines in texts.items():
        long = (line.replace("``", '"').replace("''", '"') for line in lines if line.count(" ") >= 20)
        tokens = tokenizer(as_records([line for line, _ in zip(long, range(15_000), strict=False)]))
        words = np.array(tokens.words.to_pylist(), object)[tokens.indices]
        found[name] = [], []
        for at, record in enumerate(np.split(words, np.cumsum(tokens.lengths)[:-1])):
            found[name][at // 50 % 5 == 0].append(" ".join(record))
    return found


def written(name, lines):
    (file := kept(f"{name}.txt")).write_text("".join(f"{line}\n" for line in lines))
    return file


@figure()
def test_finding_a_source():
    fasttext, texts = pytest.importorskip("fasttext"), sources()
    pool = [line for train, _ in texts.values() for line in train[::4]]
    origins, lines = zip(*((name, line) for name, (_, rest) in texts.items() for line in rest), strict=True)
    general, their_general = filter_of(file := written("general", pool)), kenlm_of(file)
    for name, (train, _) in texts.items():
        wanted, theirs = filter_of(file := written(name, train)), kenlm_of(file)
        scored = distlm("score", wanted, written("held-out", lines), "--against", general, "record=line").ok()
        labelled = [*(f"__label__1 {line}" for line in train), *(f"__label__0 {line}" for line in pool)]
        file = written("labelled", random.Random(0).sample(labelled, len(labelled)))
        classifier = fasttext.train_supervised(str(file), lr=0.5, wordNgrams=2, thread=1, verbose=0)
        guesses = zip(*classifier.predict(list(lines)), strict=True)
        found = {
            "`--against`, with `recipe=fast`": [
                json.loads(row)["difference"] for row in scored.out.splitlines()
            ],
            "Two KenLM 5-grams": [
                (their_general.score(line) - theirs.score(line)) / tokens_in([line]) for line in lines
            ],
            "fastText": [chance if label == "__label__0" else 1 - chance for (label,), (chance,) in guesses],
        }
        is_other = [origin != name for origin in origins]
        errors = {method: f"{1 - roc_auc_score(is_other, values):.3f}" for method, values in found.items()}
        yield {"Wanted source": name} | errors
