"""Data that shares a vocabulary: from `vocab.source`, or from a Hugging Face tokenizer."""

import shutil
from collections import Counter

import pytest
import tokenizers

from support import distlm, files, made_up_text, manifest, records, rows, train, vocabulary

NO_SPLITS = ["split.valid=0", "split.test=0"]


@pytest.fixture
def prepare(tmp_path):
    def prepare(name, text, *settings):
        (tmp_path / f"{name}.txt").write_text(text)
        return distlm("prepare", tmp_path / f"{name}.txt", "--out", tmp_path / name, *settings)

    return prepare


@pytest.mark.slow
def test_from_data_a_run_or_a_model(prepare, data, unbroken, tmp_path):
    text, known = made_up_text(100, seed=1) + "novel\n", vocabulary(data)
    for name, source in {"a": data, "b": unbroken, "c": unbroken / "best"}.items():
        prepare(name, text, f"vocab.source={source}", *NO_SPLITS).ok()
        counts = Counter(word if word in known else "<unk>" for word in text.split()) + Counter({"</s>": 101})
        assert list(vocabulary(tmp_path / name).items()) == [(word, counts[word]) for word in known]
    on_data = distlm("eval", unbroken, tmp_path / "a", "--split", "train", "--json").json()
    assert on_data == pytest.approx(distlm("eval", unbroken, tmp_path / "a.txt", "--json").json())
    prepare("d", text, f"vocab.source={data}", "tokenizer=whitespace").refused("another tokenizer")
    prepare("d", text, f"vocab.source={tmp_path}").refused("vocab.source", "word list")


def test_from_a_word_list(prepare, tmp_path):
    (tmp_path / "list").write_bytes(
        "\ufeff<unk>\r\nZebra 12\r\n\r\ncafe\u0301\t3\r\nzebra\r\nU.S.\r\na ".encode()
    )
    settings = [f"vocab.source={tmp_path}/list", "tokenizer.lowercase=true", *NO_SPLITS]
    assert "U.S." in prepare("data", "a a café b\n", *settings).ok().err
    assert list(vocabulary(tmp_path / "data").items()) == [
        ("</s>", 1),
        ("<unk>", 1),
        ("zebra", 0),
        ("café", 1),
        ("a", 2),
    ]
    (tmp_path / "list").write_text("a\nrunning text\n")
    prepare("other", "a", *settings).refused("list, line 2", "a word a line")


@pytest.mark.slow
def test_training_on_several_data_sets(prepare, data, unbroken, tmp_path):
    texts = {"a": made_up_text(200, seed=1), "b": made_up_text(300, seed=2)}
    held_out = {"a": made_up_text(20, seed=3), "b": made_up_text(30, seed=4)}
    texts["joined"], held_out["joined"] = "".join(texts.values()), "".join(held_out.values())
    for name, text in texts.items():
        (valid := tmp_path / f"{name}.valid").write_text(held_out[name])
        splits = ["--valid", valid, "split.test=0", "split.keep_copies=true"]
        prepare(name, text, f"vocab.source={data}", *splits).ok()
    both, start = [tmp_path / "a", tmp_path / "b"], f"train.init_from={unbroken}"
    one_batch = ["train.batch_size=100000", "model.dropout=0", "train.epochs=3"]
    train(both[0], tmp_path / "run", both[1], *one_batch).ok()
    train(tmp_path / "joined", tmp_path / "peer", *one_batch).ok()
    for key in ("loss", "valid_perplexity"):
        assert dict(rows(tmp_path / "run", key)) == pytest.approx(
            dict(rows(tmp_path / "peer", key)), rel=1e-5
        )
    assert vocabulary(tmp_path / "run/best") == vocabulary(tmp_path / "joined")
    train(both[0], tmp_path / "run", *one_batch).refused("data differs")

    train(both[0], tmp_path / "more", both[1], start, "train.max_steps=1").ok()
    assert rows(tmp_path / "more", "loss")[0][1] < rows(tmp_path / "run", "loss")[0][1] - 0.1
    prepare("own", texts["b"]).ok()
    train(both[0], tmp_path / "refused", tmp_path / "own").refused("another vocabulary", "vocab.source")


@pytest.fixture
def subwords(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, special_tokens=["[UNK]", "<s>", "[PAD]"])
    tokenizer.train_from_iterator(made_up_text(100).splitlines(), trainer)
    awkward = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    awkward.enable_truncation(3)
    awkward.enable_padding(length=9)
    awkward.model.dropout = 0.5
    awkward.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    awkward.save(str(tmp_path / "mine.json"))
    return tokenizer


@pytest.mark.slow
def test_a_hugging_face_tokenizer_goes_with_the_data_and_the_model(prepare, subwords, tmp_path):
    lines, data = [*made_up_text(200, seed=1).splitlines(), "w1 é"], tmp_path / "data"
    settings = ["tokenizer=hf", f"tokenizer.path={tmp_path}/mine.json", *NO_SPLITS]
    prepare("data", " \r\n \r\n".join(lines), *settings).ok()
    assert records(data, "train") == [
        " ".join(subwords.encode(line).tokens).replace("[UNK]", "<unk>") for line in lines
    ]
    assert set(vocabulary(data)) == {"</s>", "<unk>", *subwords.get_vocab()} - {"[UNK]", "<s>"}
    assert not any(str(tmp_path).encode() in content for content in files(data).values())

    (tmp_path / "mine.json").unlink()
    train(data, tmp_path / "run", "train.max_steps=5").ok()
    expected = distlm("eval", tmp_path / "run", data, "--split", "train", "--json").json()
    fingerprint = manifest(data)["fingerprint"]
    shutil.rmtree(data)
    assert distlm("eval", tmp_path / "run", tmp_path / "data.txt", "--json").json() == pytest.approx(expected)
    prepare("again", "\n".join(lines), f"vocab.source={tmp_path}/run", *NO_SPLITS).ok()
    assert manifest(tmp_path / "again")["fingerprint"] == fingerprint

    (stored,) = tmp_path.glob("run/checkpoints/*/tokenizer.json")
    stored.write_text("{}")
    distlm("eval", tmp_path / "run", tmp_path / "data.txt").refused("tokenizer.json", "damaged")


@pytest.mark.slow
def test_a_hub_name_and_wrong_paths(prepare, subwords, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda **call: (
            asked.append(call["repo_id"]) or f"{tmp_path}/{call['repo_id'].partition('/')[2]}.json"
        ),
    )
    prepare("data", "w1 w2", "tokenizer=hf", "tokenizer.path=team/mine", *NO_SPLITS).ok()
    assert (asked, records(tmp_path / "data", "train")) == (
        ["team/mine"],
        [" ".join(subwords.encode("w1 w2").tokens)],
    )
    for path, cause in {
        "team/absent": "hub",
        "absent.json": "does not exist",
        tmp_path / "data.txt": "is not a",
    }.items():
        prepare("other", "w1", "tokenizer=hf", f"tokenizer.path={path}").refused(path, cause)
    prepare("other", "w1", "tokenizer=hf").refused("tokenizer.path")
