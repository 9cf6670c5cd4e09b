import pickle

import pytest

from distlm.errors import UserError
from distlm.store.folder import Folder, redact


@pytest.mark.parametrize("as_uri", [False, True])
def test_objects_can_be_put_listed_read_and_deleted(tmp_path, as_uri):
    path = tmp_path / "a = é"
    folder = pickle.loads(pickle.dumps(Folder(path.as_uri() if as_uri else path)))
    assert folder.names() == []
    folder.put("inner/one.gz", b"first")
    folder.put("inner/one.gz", b"second")
    folder.append("inner/one.gz", b"!")
    assert (path / "inner/one.gz").read_bytes() == (folder / "inner").get("one.gz") == b"second!"
    assert (folder / "inner").names() == ["one.gz"]
    folder.delete("inner")
    assert folder.names() == []


def test_a_failed_put_leaves_the_old_object(tmp_path, monkeypatch):
    folder = Folder(tmp_path)
    folder.put("name", b"old")

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        folder.put("name", b"new")
    assert (folder.names(), folder.get("name")) == (["name"], b"old")


def test_a_newer_format_is_refused(tmp_path):
    Folder(tmp_path).put_json("manifest.json", {"kind": "data", "format": 99})
    with pytest.raises(UserError, match="upgrade distlm"):
        Folder(tmp_path).manifest("data")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/path", "https://***@host/path"),
        ("see s3://KEY:se/cret@bucket/run now", "see s3://***@bucket/run now"),
        (
            "postgresql://host/db?user=me&password=x1&ssl=on",
            "postgresql://host/db?user=me&password=***&ssl=on",
        ),
        ("sqlite:////home/me@work/mlflow.db", "sqlite:////home/me@work/mlflow.db"),
        ("gs://anonymous@bucket/run", "gs://anonymous@bucket/run"),
        ("ftp://anonymous@x:secret@host/run", "ftp://***@host/run"),
        ("runs/me@work", "runs/me@work"),
    ],
)
def test_credentials_are_hidden(text, shown):
    assert redact(text) == shown
