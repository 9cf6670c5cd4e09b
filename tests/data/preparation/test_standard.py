import functools
import gzip
import http.server
import io
import tarfile
import threading
import zipfile

import pytest

from distlm.data.standard import BROWN, CORPORA

from support import distlm, files, manifest, shared_data


@pytest.fixture
def archive():
    return shared_data("brown-nltk.zip")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` in place of NLTK's site. Yields the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["User-Agent"].startswith("Python-urllib"):
                self.send_error(403)
            else:
                super().do_GET()

        def log_request(self, *_):
            asked.append(self.path)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever).start()
        url = f"http://127.0.0.1:{running.server_port}/brown.zip"
        monkeypatch.setitem(CORPORA, "brown", BROWN._replace(url=url))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield asked
        running.shutdown()


@pytest.mark.slow
def test_the_protocols_text_and_counts(archive, tmp_path):
    for name, text in BROWN.splits(str(archive)).items():
        assert text + "\n" == gzip.decompress((shared_data("brown") / f"{name}.txt.gz").read_bytes()).decode()
    distlm("prepare", "--corpus", "brown", archive, "--out", tmp_path).ok()
    found = manifest(tmp_path)
    assert found["vocab_size"] == 17_906
    assert {
        name: (each["records"], each["tokens"], each["oov"]) for name, each in found["splits"].items()
    } == {
        "train": (9_693, 800_066, 39_071),
        "valid": (2_793, 200_012, 8_524),
        "test": (3_181, 176_781, 7_587),
    }
    assert found["split"]["keep_copies"]


@pytest.mark.slow
def test_the_download_is_checked_and_kept(archive, server, tmp_path):
    def attempt(out):
        return distlm("prepare", "--corpus", "brown", "--out", tmp_path / out, "vocab.max_size=99")

    for cause in ("404", "damaged"):
        result = attempt("data")
        assert result.code == 2 and cause in result.err
        assert not (tmp_path / "cache").exists() and not (tmp_path / "data").exists()
        (tmp_path / "brown.zip").write_bytes(archive.read_bytes()[:-5000])
    (tmp_path / "brown.zip").write_bytes(archive.read_bytes())
    attempt("data").ok()
    attempt("again").ok()
    assert len(server) == 3 and files(tmp_path / "data") == files(tmp_path / "again")
    assert manifest(tmp_path / "data")["vocab_size"] == 99
    (tmp_path / "cache/distlm/brown.zip").write_text("damaged")
    assert CORPORA["brown"].splits(None) and len(server) == 4


def test_another_text_is_refused(archive, tmp_path):
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(tmp_path / "other.zip", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"Fulton", b"Felton"))
    out = ["--out", tmp_path / "data"]
    distlm("prepare", "--corpus", "brown", tmp_path / "other.zip", *out).refused("not NLTK's Brown")
    distlm("prepare", "--corpus", "brown", archive, "split.valid=0.3", *out).refused("its own splits")
    distlm("prepare", "--corpus", "black", *out).refused("brown")


@pytest.mark.slow
def test_wikitext2_has_its_published_counts_from_a_folder_a_zip_or_a_tar(tmp_path):
    folder = shared_data("wikitext2")
    texts = {
        name: gzip.decompress((folder / f"{name}.txt.gz").read_bytes()) for name in ("train", "valid", "test")
    }
    with (
        zipfile.ZipFile(tmp_path / "w.zip", "w") as zipped,
        tarfile.open(tmp_path / "w.tgz", "w:gz", compresslevel=1) as tar,
    ):
        for name, text in texts.items():
            zipped.writestr(f"wikitext-2/wiki.{name}.tokens", b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
            member = tarfile.TarInfo(f"./data/{name}.txt")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text))
    corpus = CORPORA["wikitext2"]
    assert corpus.splits(str(tmp_path / "w.zip")) == corpus.splits(str(tmp_path / "w.tgz"))
    distlm("prepare", "--corpus", "wikitext2", folder, "--out", tmp_path / "data").ok()
    found = manifest(tmp_path / "data")
    assert found["vocab_size"] == 33_278
    assert [each["tokens"] for each in found["splits"].values()] == [2_088_628, 217_646, 245_569]
    distlm("prepare", "--corpus", "ptb", folder, "--out", tmp_path / "other").refused("not Mikolov's Penn")
