"""`prepare` says what it met in the text, and shows how it read it."""

import pytest

from support import distlm, records

WHOLE = ["vocab.min_count=1", "split.valid=0", "split.test=0"]
PLAIN = "An owl sat here.\nIt flew, at 9.\n\nNo owl came back.\n"


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepare(files, *arguments, out="data", settings=WHOLE):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return distlm("prepare", *arguments, "--out", out, *settings).ok().err

    return prepare


def warnings(err):
    return [line for line in err.splitlines() if line.startswith("warning: ")]


def test_very_long_lines_get_a_cure_that_works(prepare, tmp_path):
    (hint,) = warnings(prepare({"text": "owl sat " * 20_000}, "text"))
    assert "wrap=5000" in hint
    assert not warnings(prepare({}, "text", "wrap=5000", out="cured"))
    assert records(tmp_path / "cured", "train") == ["owl sat " * 624 + "owl sat"] * 32
    assert not warnings(prepare({}, "text", "format=text", out="meant"))


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (PLAIN, None),
        ("an owl sat\nit flew\nno owl came\n", None),
        ("Owls\nAn owl sat.\n\nHens\nA hen ran.\n", None),
        ("Owls, hens\nAn owl, a hen.\n", None),
        ("1 owl sat\n1 hen ran\n", None),
        ("\tAn owl sat.\n\tIt flew.\n", None),
        ("猫头鹰坐在树上。\n它飞走了，没有回来。\n", "tokenizer=hf"),
        ("นกฮูกนั่งอยู่บนต้นไม้ แล้วมันก็บินไป\n", "tokenizer=hf"),
        ("猫头鹰 坐 在 树 上 。\n它 飞 走 了 。\n", None),
    ],
)
def test_only_doubtful_text_gets_a_hint(prepare, text, hint):
    found = warnings(prepare({"text": text}, "text"))
    assert [hint in each for each in found] == [True] if hint else not found


def test_held_out_files_that_are_given_as_such_need_no_warning(prepare, tmp_path):
    files = {"in/train.txt": "an owl\n", "in/dev.txt": "a hen\n", "in/test.txt": "a fox\n"}
    err = prepare(files, "in", "--valid", "in/dev.txt", "--test", "in/test.txt", settings=WHOLE[:1])
    assert not warnings(err) and "train.txt begins" in err and "hen" not in err
    assert records(tmp_path / "data", "train") == ["an owl"]


@pytest.mark.parametrize(
    "name", ["README", "readme.rst", "00_README.txt", "LICENSE-MIT", "Licence.md", "COPYING"]
)
@pytest.mark.parametrize("path", ["in", "in/*"])
def test_documentation_is_never_taken_in_silently(prepare, tmp_path, name, path):
    err = prepare({"in/notice of owls.txt": "an owl\n", f"in/{name}": "about\n"}, path)
    is_read = "about" in records(tmp_path / "data", "train")
    (line,) = [line for line in err.splitlines() if f"in/{name}" in line]
    assert line.startswith("warning: the text includes" if is_read else "left out") and "owls" not in line


def test_a_corpus_of_documentation_needs_no_warning(prepare):
    assert not warnings(prepare({"a/README.md": PLAIN, "b/README.md": PLAIN}, "*/README.md"))


def test_the_bad_records_of_all_files_are_counted_together(prepare):
    files = {"a.tsv": "1\tit flew\n2\n3\tit sat\n", "b.tsv": "1\tan owl\n2\tit ran\n3\n"}
    (loss,) = warnings(prepare(files, *files, "text_field=2", "skip_bad=true"))
    assert "skipped 2 bad" in loss and "a.tsv, line 2" in loss


def test_an_empty_split_is_blamed_only_on_its_own_bad_records(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "an owl"}\n{\n')
    (tmp_path / "b.jsonl").write_text("")
    (tmp_path / "c.jsonl").write_text("{\n")

    def error(name):
        command = ["prepare", tmp_path / "a.jsonl", "--valid", tmp_path / name, "--out", tmp_path / name[0]]
        return distlm(*command, "split.test=0", "skip_bad=true").err.splitlines()[-1]

    assert "the valid split is empty" in error("b.jsonl") and "skipped" not in error("b.jsonl")
    assert "skipped 1 bad record; the first is " in error("c.jsonl") and "c.jsonl, line 1" in error("c.jsonl")


def test_reserved_tokens_are_counted(prepare):
    err = prepare({"text": "<s> a <unk> </s> <s> b <unk> <unk> </s>\nc </s>\nd\n"}, "text")
    assert "from around 2 records" in err
    assert warnings(err)[0].endswith(": 3 <unk>, 1 <s>, 1 </s>")


def test_the_first_records_are_shown_as_read_and_as_tokens(tmp_path):
    (tmp_path / "text").write_text("\nOwl, owl!\nowl\x1b[2J\n" + "owl " * 99 + "\nnot shown\n")
    settings = ["split.valid=0", "split.test=0", "tokenizer.lowercase=true"]
    err = distlm("prepare", tmp_path / "text", "--out", tmp_path / "data", *settings).ok().err
    lines = [line.split(maxsplit=1)[1] for line in err.splitlines()[-6:]]
    assert lines[:3] == ["Owl, owl!", "owl | <unk> | owl | <unk> | </s>", r"owl\x1b[2J"]
    assert lines[4] == "owl " * 25 + "..." and "not shown" not in err


def test_either_mark_alone_is_dropped(prepare, tmp_path):
    assert "from around 2 records" in prepare({"text": "<s> an owl\nit flew </s>\n"}, "text")
    assert records(tmp_path / "data", "train") == ["an owl", "it flew"]


def test_the_cache_beside_a_saved_data_set_is_left_out(prepare, tmp_path):
    files = {"in/dataset_info.json": "{}", "in/cache-0b00bea6.arrow": "mapped rows", "in/a.txt": "an owl\n"}
    assert "in/cache-0b00bea6.arrow" in prepare(files, "in")
    assert records(tmp_path / "data", "train") == ["an owl"]


def test_json_without_a_text_gets_a_cure_that_loses_nothing(prepare, tmp_path):
    (tmp_path / "a.txt").write_text('{"body": "an owl"}')
    distlm("prepare", "a.txt", "--out", "data").refused("one of those it has: 'body'", "format=text")
    assert not warnings(prepare({}, "a.txt", "text_field=body", out="cured"))
    assert records(tmp_path / "cured", "train") == ["an owl"]
    (tmp_path / "a.jsonl").write_text('{"text": ["an owl", "a hen"]}')
    distlm("prepare", "a.jsonl", "--out", "listed").refused("join its items")
