"""Corpora and tokens that other tools wrote must give what a clean text gives, or a refusal with its cure."""

import gzip
import io
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from warcio.warcwriter import WARCWriter

import distlm as package
from distlm.config.schema import TokenizerConfig
from distlm.data.readers.compression import zstd
from distlm.data.tokenizers import Tokenizer

from support import distlm, manifest, ngram, records, train

LINES = ["the gull flies", "a tern dives", "the tern flies"]
PROSE = [
    "The gull sat on the mast... and waited.",
    "We saw the gull, and the gull saw us.",
    "Well... we waited.",
]
WHOLE = ["vocab.min_count=1", "split.valid=0", "split.test=0"]


@pytest.fixture
def prepare(tmp_path):
    def run(name, content, *settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        result = distlm("prepare", tmp_path / name, "--out", tmp_path / f"{name}.data", *WHOLE, *settings)
        result.data = tmp_path / f"{name}.data"
        return result

    return run


def lines_of(result):
    return records(result.ok().data, "train")


def wet(pages, kind="conversion"):
    writer = WARCWriter(content := io.BytesIO(), gzip=True)
    writer.write_record(writer.create_warcinfo_record("pages", {"isPartOf": "a crawl"}))
    for number, page in enumerate(pages):
        payload = io.BytesIO(page.encode())
        writer.write_record(writer.create_warc_record(f"https://example.org/{number}", kind, payload))
    return content.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


def with_a_long_window(text):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(text.encode()) + packer.flush()


FORMS = {
    "pages.warc.wet.gz": wet(LINES),
    "pages.wet": gzip.decompress(wet([f"{line}\n" for line in LINES])),
    "tokens.jsonl": "\n".join(json.dumps({"text": line.split()}) for line in LINES),
    "tokens.parquet": parquet(text=[*(line.split() for line in LINES), None]),
    "dump.zst": with_a_long_window("\n".join(json.dumps({"text": line}) for line in LINES)),
    "header.csv": '"first\nname";"and ""the""\r\nnext";text\n' + "".join(f"1;2;{line}\n" for line in LINES),
    "stories.txt": "{}<|endoftext|>\n<|endoftext|>\n<|begin_of_text|>{}\n{}\n".format(*LINES),
    "mac.txt": "\r".join(LINES),
    "stray.txt": "\r\n".join(line.replace(" ", "\r", 1) for line in LINES),
    "directions.txt": "\n".join(f"\u202b{line}\u200f\u2069".replace(" ", " \u061c") for line in LINES),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_clean_text(prepare, name):
    result = prepare(name, FORMS[name])
    assert lines_of(result) == LINES and "warning" not in result.err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("pages.warc.gz", wet(["HTTP/1.1 200 OK\r\n\r\n<p>a</p>"], "response"), "WET"),
        ("pages.txt", FORMS["pages.wet"], "format=warc"),
        ("ids.jsonl", '{"text": [464, 7024]}', "is a list"),
        ("ids.parquet", parquet(text=[[464, 7024]]), "not text"),
        ("turns.parquet", parquet(text=[LINES]), "lists of texts"),
        *(
            (
                name,
                f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n",
                "Git LFS",
            )
            for name in ("part.txt", "part.jsonl.gz", "part.parquet")
        ),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_a_form_that_is_not_read_gets_its_cause(prepare, name, content, words):
    prepare(name, content).refused(words)


@pytest.mark.parametrize("name", ["pages.warc.wet.gz", "pages.wet"])
def test_an_archive_that_is_cut_short_never_gives_part_of_a_page(prepare, name):
    for cut in range(7, 700, 31):
        result = prepare(f"{cut}-{name}", FORMS[name][:-cut])
        assert result.code == 2 or (name == "pages.wet" and set(lines_of(result)) < set(LINES))


def test_a_filter_keeps_each_pages_address(prepare, tmp_path):
    model = ngram(prepare("pages.warc.wet.gz", wet(LINES)).ok().data, tmp_path / "model")
    distlm("score", model, tmp_path / "pages.warc.wet.gz", "--out", tmp_path / "out").ok()
    with gzip.open(tmp_path / "out/pages.warc.wet.jsonl.gz") as file:
        found = [(row["url"], row["text"]) for row in map(json.loads, file)]
    assert found == [(f"https://example.org/{at}", line) for at, line in enumerate(LINES)]


@pytest.mark.parametrize(
    "row", ["." * 60, ". " * 40, "... " * 9, ".\n\t" * 9, "-=" * 30, "\u2026" * 20, "\u2605\ufe0f" * 9]
)
def test_a_row_of_marks_ranks_below_prose_in_every_way_of_scoring(prepare, tmp_path, row):
    text = "\n".join([*PROSE, f"So {row[:4]} we waited."])
    model = package.load(ngram(prepare("prose.txt", text).ok().data, tmp_path / "model"))
    junk = f"buy {row} now"
    assert len(model.tokenize(junk)) == 3 and model.perplexity(junk) > max(map(model.perplexity, PROSE))
    for copies in (1, 20_000):
        assert model.score_batch([junk] * copies)[-1] == pytest.approx(model.score(junk))


def test_tags_stay_whole_and_both_unknown_words_are_one(prepare):
    found = lines_of(
        prepare("talk.txt", "[noise] so <UNK> a[i]\n<SPOKEN_NOISE> yes {lip-smack}......<|endoftext|>no")
    )
    assert found == ["[noise] so <unk> a [ i ]", "<SPOKEN_NOISE> yes {lip-smack} ...... <unk> no"]
    assert lines_of(prepare("split.txt", "so <UNK> so", "tokenizer=whitespace")) == ["so <unk> so"]


def test_a_stored_tokenizer_keeps_its_rules_and_fits_the_same_words_under_later_ones(prepare, monkeypatch):
    text, today = "so <UNK> [noise] ......", Tokenizer.configured(TokenizerConfig())
    assert len(today.split(text)) == 4 and len(replace(today, rules=1).split(text)) == 13
    new = manifest(prepare("new.txt", "\n".join(LINES)).ok().data)
    monkeypatch.setattr("distlm.data.tokenizers.RULES", 1)
    old = manifest(prepare("old.txt", "\n".join(LINES)).ok().data)
    assert new["tokenizer"] != old["tokenizer"] and new["vocab_fingerprint"] == old["vocab_fingerprint"]


@pytest.mark.parametrize(
    ("text", "is_split"),
    [
        ("海鸥 飞 过 港口\n我们 看见 海鸥\n港口 有 灯塔", True),
        ("the gu@@ ll fl@@ ies\na te@@ rn di@@ ves", True),
        ("海鸥\n港口\n灯塔\n我们", False),
    ],
)
def test_text_that_another_tool_has_split_gets_a_warning(prepare, text, is_split):
    assert ("tokenizer=whitespace" in prepare("text.txt", text).ok().err) == is_split


@pytest.mark.parametrize("splitter", ["Whitespace", "ByteLevel", "Metaspace"])
def test_subwords_lose_no_text_and_have_one_unknown_word(prepare, tmp_path, splitter):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)()
    trained.train_from_iterator(
        [f" {line}" for line in LINES], tokenizers.trainers.BpeTrainer(show_progress=False)
    )
    trained.add_special_tokens(["[PAD]"])
    trained.save(str(path := tmp_path / "tokenizer.json"))
    data = prepare("text.txt", "\n".join(LINES), "tokenizer=hf", f"tokenizer.path={path}").ok().data
    model = package.load(ngram(data, tmp_path / "model"))
    the, gull = model.tokenize("the gull")
    assert model.tokenize("the <unk> gull <UNK> [PAD]")[:4] == [the, "<unk>", gull, "<unk>"]
    assert model.tokenize("[PAD]")[-1] == "[PAD]"
    assert model.perplexity("the gull flies дёшево") > model.perplexity("a gull dives")


def test_sentencepieces_own_file_is_named(prepare, tmp_path):
    (path := tmp_path / "spiece.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\x00\xe1")
    prepare("text.txt", "a b", "tokenizer=hf", f"tokenizer.path={path}").refused(
        "SentencePiece", "spm_encode"
    )


def test_neighbors_reads_and_writes_subwords_as_text(prepare, tmp_path):
    trained, lines = (
        tokenizers.ByteLevelBPETokenizer(),
        ["the king is asking", "king and queen", "a queen is talking"],
    )
    trained.train_from_iterator(lines * 2, 275, 1, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    assert {"king", "Ġking"} <= trained.get_vocab().keys()
    data = prepare("text.txt", "\n".join(lines), "tokenizer=hf", f"tokenizer.path={tmp_path}").ok().data
    train(data, tmp_path / "run", "train.max_steps=1").ok()
    found = distlm("neighbors", tmp_path / "run", "king", "##king", "--count", 99, "--json").json()
    assert list(found) == ["king", "##king"] and "##king" in found["king"] and "king" in found["##king"]
    assert not any("Ġ" in word for word in found["king"] if word != "Ġ")
    distlm("neighbors", tmp_path / "run", "kings").refused("2 tokens", "king ##s")
