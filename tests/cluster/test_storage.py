"""The same tests on local files, on S3, and on a stand-in for Google Cloud Storage."""

import gzip
import os
import shutil
import uuid
from typing import Any, NamedTuple

import pytest
from pyarrow import fs

from distlm.errors import Unreachable, UserError
from distlm.store import filesystems, run_folder
from distlm.store.folder import Folder
from distlm.store.run_folder import LogFile

from drills import Drill, assert_close, assert_same
from hosts import shell
from support import distlm, ngram, rows, train


class Place(NamedTuple):
    """A new folder, and a way to it that does not go through distlm."""

    folder: Folder
    files: fs.FileSystem
    server: Any

    def uri(self, name):
        return (self.folder / name).location

    def stored(self):
        found = self.files.get_file_info(fs.FileSelector(self.folder.path, True, True))
        paths = [each.path for each in found if each.is_file]
        return {
            path[len(self.folder.path) + 1 :]: self.files.open_input_stream(path, None).read()
            for path in paths
        }


@pytest.fixture(params=["local", "s3", "gcs"])
def place(request, tmp_path):
    if request.param == "local":
        return Place(Folder(tmp_path / "a = é"), fs.LocalFileSystem(), None)
    server = request.getfixturevalue(request.param)
    return Place(Folder(server.uri(f"{uuid.uuid4().hex}/a = é")), server.files, server)


in_buckets = pytest.mark.parametrize("place", ["s3", "gcs"], indirect=True)


def test_listing_and_deleting(place):
    folder, many = place.folder, [f"{number:02}" for number in range(25)]
    assert (folder.exists(), folder.names(), folder.entry()) == (False, [], None)
    for name in ["one.gz", "inner/deep/two", "inner-most", *(f"many/{each}" for each in many)]:
        folder.put(name, b"12345")
    listed = [(each.place.name, each.is_folder, each.size) for each in folder.entries()]
    assert listed == [
        ("inner", True, None),
        ("inner-most", False, 5),
        ("many", True, None),
        ("one.gz", False, 5),
    ]
    assert ((folder / "inner").names(), (folder / "many").names()) == (["deep"], many)
    assert (folder.is_folder("inner/deep"), folder.is_file("inner"), folder.exists("inn")) == (
        True,
        False,
        False,
    )
    for name in ("inner", "many/", "one.gz", "never"):
        folder.delete(name)
    assert (folder.names(), place.stored()) == (["inner-most"], {"inner-most": b"12345"})


@pytest.mark.parametrize("size", [0, 5, 12 * 2**20])
def test_reading_from_any_offset(place, size, monkeypatch):
    monkeypatch.setattr(filesystems, "_UPLOADING_BYTES", 11 * 2**20)
    folder, content = place.folder, os.urandom(size)
    folder.put_chunks("file", lambda: [content[:2], b"", content[2:-1], content[2:][-1:]])
    assert place.stored() == {"file": content}
    assert bytes(folder.mapped("file")) == content
    for offset in (0, max(size - 3, 0), size, size + 1):
        with (folder / "file").stream(offset) as stream:
            assert folder.get("file", offset) == stream.read() == content[offset:]
    with pytest.raises(FileNotFoundError):
        folder.get("other")


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("size", [3, 11 * 2**20])
def test_a_write_that_fails_stores_nothing(place, size, error):
    def chunks():
        yield bytes(size)
        raise error

    place.folder.put("old", b"whole")
    for name in ("old", "new"):
        with pytest.raises(error):
            place.folder.put_chunks(name, chunks)
    assert place.stored() == {"old": b"whole"}


def test_an_object_that_is_replaced_between_opening_and_reading(place, monkeypatch):
    folder, honest = place.folder, Folder.open
    folder.put("status", b"1")

    def open_and_replace(*arguments):
        monkeypatch.undo()
        file = honest(*arguments)
        folder.put("status", b"2")
        return file

    monkeypatch.setattr(Folder, "open", open_and_replace)
    assert folder.get("status") == (b"2" if place.server else b"1")


def test_a_log_grows_without_being_rewritten(place, monkeypatch):
    monkeypatch.setattr(run_folder, "PART_BYTES", 20)
    writer, reader, content = LogFile(place.folder, "log"), LogFile(place.folder, "log"), b"x" * 100
    assert reader.read() == b""
    writer.replace(content)
    for number in range(12):
        writer.append(line := b"line %d\n" % number)
        assert reader.read(len(content)) == line
        content += line
    assert [reader.read(offset) for offset in (0, 101, 130)] == [content, content[101:], content[130:]]
    if place.server:
        assert sorted(map(len, place.stored().values())) == [21, 21, 21, 23, 100]

    successor = LogFile(place.folder, "log")  # as after a kill
    successor.replace(content[:121])
    successor.append(b"again\n")
    assert reader.read() == content[:121] + b"again\n"
    successor.consolidate()
    assert place.stored() == {"log": content[:121] + b"again\n"}


@in_buckets
def test_a_log_is_read_whole_while_it_is_consolidated(place, monkeypatch):
    writer, honest = LogFile(place.folder, "log"), Folder.get
    writer.replace(b"one ")
    writer.append(b"two")

    def get_and_consolidate(*arguments):
        monkeypatch.undo()
        content = honest(*arguments)
        writer.consolidate()
        return content

    monkeypatch.setattr(Folder, "get", get_and_consolidate)
    assert LogFile(place.folder, "log").read() == b"one two"


@in_buckets
def test_a_frozen_service_is_given_up(place, monkeypatch):
    place.folder.put("name", b"old")
    monkeypatch.setattr(filesystems, "DEADLINE_SECONDS", 0.5)
    with place.server.frozen():
        for request in (lambda: place.folder.get("name"), lambda: place.folder.put("other", b"new")):
            with pytest.raises(Unreachable, match="a request hangs"):
                request()
    monkeypatch.undo()
    assert place.folder.get("name") == b"old"


def test_the_commands(place, data, unbroken, models, tmp_path):
    place.folder.put("texts/all.txt.gz", gzip.compress((data.parent / "text.txt").read_bytes()))
    texts, prepared, run, counted, scored = map(place.uri, ["texts", "data", "run", "ngram", "scored"])
    distlm(
        "prepare", texts, "--out", prepared, "split.valid=0.1", "split.test=0.1", "vocab.min_count=20"
    ).ok()
    train(prepared, run, "train.max_steps=50", "checkpoint.every_steps=20").ok()
    assert "resuming from step 50" in train(prepared, run).ok().err
    ngram(prepared, counted, "order=4")
    for model, reference in ((run, unbroken), (counted, models["ngram"])):
        expected = distlm(
            "eval", shutil.copytree(reference, tmp_path / reference.name), data, "--json"
        ).json()
        assert distlm("eval", model, prepared, "--json").json() == expected
    distlm("score", counted, texts, "--out", scored, "workers=1").ok()

    stored = place.stored()
    for name, content in stored.items():
        (tmp_path / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    assert_same(tmp_path / "copy/run", unbroken)
    assert len(list((tmp_path / "copy/run/checkpoints").iterdir())) == 2
    assert [name for name in stored if ".tail" in name or ".preparing" in name or ".counting" in name] == []
    (scores,) = (tmp_path / "copy/scored").glob("all*")
    assert len(gzip.decompress(scores.read_bytes()).splitlines()) == 900


def test_a_read_only_disk(data, models, tmp_path):
    disk = tmp_path / "disk"
    train(data, disk / "paused", "train.max_steps=5").ok()
    shell(f"mount --bind -o ro {disk} {disk}")
    try:
        text, out = data.parent / "text.txt", disk / "out"
        for result in (
            distlm("prepare", text, "--out", out, "workers=1"),
            train(data, out),
            train(data, disk / "paused"),
            distlm("ngram", data, "--out", out, "workers=1"),
            distlm("score", models["ngram"], text, "--out", out, "workers=1"),
            distlm("report", disk / "paused", "--out", out),
        ):
            assert (result.code, "file system is read-only" in result.err.splitlines()[-1]) == (2, True), (
                result.err
            )
        assert distlm("eval", disk / "paused", data, "--json").json()["tokens"] > 0
    finally:
        shell(f"umount {disk}")


def test_workers_save_before_they_give_up_on_their_data(data, unbroken, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    drill = Drill(None, copy, tmp_path)
    drill.trap("step", 15)
    drill.start("checkpoint.every_steps=null", layout=["parallel.vocab=1", "parallel.data=2"])
    drill.caught()
    (copy / "valid-00000.parquet").write_bytes(b"not Parquet")
    drill.release()
    assert drill.driver.finish().code == 2
    epoch = rows(unbroken, "valid_perplexity")[0][0]
    assert f"resuming from step {epoch}" in train(data, drill.run).ok().err
    assert_close(drill.run, unbroken)


def test_a_program_that_changes_its_keys_connects_with_the_new_ones(s3, monkeypatch):
    Folder(s3.uri("keys")).put("name", b"1")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="refused"):
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        Folder(s3.uri("keys")).get("name")
    assert Folder(s3.uri("keys")).get("name") == b"1"
