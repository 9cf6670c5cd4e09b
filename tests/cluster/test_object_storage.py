import gzip
import os
import time

import pytest
from pyarrow import fs

from distlm.errors import Unreachable
from distlm.store import filesystems
from distlm.store.folder import Folder

from drills import Drill, assert_same
from hosts import Running
from servers import SECRET
from support import DISTLM, distlm, files, status


@pytest.fixture(scope="module")
def remote_data(s3, data):
    Folder("s3://corpora").put("my texts/é=1.txt.gz", gzip.compress((data.parent / "text.txt").read_bytes()))
    splits = ["split.valid=0.1", "split.test=0.1", "vocab.min_count=20"]
    distlm("prepare", "s3://corpora/my texts/é=1.txt.gz", "--out", "s3://corpora/data/", *splits).ok()
    return "s3://corpora/data"


def download(s3, path, target):
    target.mkdir()
    fs.copy_files(path, str(target), source_filesystem=s3.files, destination_filesystem=fs.LocalFileSystem())
    return target


def test_a_run_outlasts_an_outage_and_equals_one_on_disk(s3, remote_data, data, tmp_path_factory, tmp_path):
    on_disk = Drill(None, data, tmp_path_factory.mktemp("disk"))
    on_disk.start().finish().ok()

    drill = Drill(
        None, remote_data, tmp_path, "s3://corpora/runs/first?region=us-east-1"
    )  # a connection of its own
    drill.trap("step", 15)  # so the outage meets the first checkpoint
    drill.start("train.max_steps=100")
    drill.caught()
    s3.shut_down()
    drill.release()
    drill.driver.says("does not answer; trying again")
    time.sleep(15)  # longer than a lease lasts, and than a worker may be silent
    s3.start()
    first = drill.driver.finish().ok()
    assert (status(drill.run)["state"], status(drill.run)["restarts"]) == ("paused", 0)
    second = drill.start().finish().ok()

    copy = download(s3, "corpora/runs/first", tmp_path / "copy")
    assert_same(copy, on_disk.run)
    assert len([each for each in (copy / "checkpoints").iterdir() if files(each)]) == 2
    assert SECRET not in str([files(copy), first, second])
    scores = distlm("eval", drill.run, remote_data, "--json").json()
    assert scores == distlm("eval", on_disk.run, data, "--json").json()
    distlm("report", drill.run, "--out", "s3://corpora/report").ok()
    assert "curves-by-time.png" in Folder("s3://corpora/report").names()


def test_mistakes_are_refused_and_not_waited_for(s3, remote_data, data):
    def refusal(*arguments, **env):
        return Running([*DISTLM, *arguments], os.environ | env).finish(60)

    refusal("status", remote_data, AWS_SECRET_ACCESS_KEY="wrong").refused("is refused", "credentials")
    refusal("status", remote_data, AWS_ENDPOINT_URL="http://127.0.0.1:9").refused("cannot be reached")
    distlm("train", "s3://corpora/nothing", "--run", "s3://corpora/run").refused("does not exist")
    distlm("status", "s3://corpora/ann@example.org").refused("ann@example.org is not a run folder")
    distlm("status", "s3://corpora/data?colour=red").refused("cannot open", "colour")


def test_the_endpoint_may_be_in_the_uri(s3, remote_data, unbroken):
    env = {name: value for name, value in os.environ.items() if name != "AWS_ENDPOINT_URL"}
    uri = f"{remote_data}?endpoint_override=127.0.0.1:{s3.port}&scheme=http"
    assert Running([*DISTLM, "eval", unbroken, uri, "--json"], env).finish().json()["tokens"] > 0


def test_patience_has_an_end(s3, remote_data, monkeypatch):
    folder = Folder(remote_data)
    assert folder.exists()
    monkeypatch.setattr(filesystems, "RETRY_SECONDS", 1)
    s3.stop()
    with pytest.raises(Unreachable, match="has not answered"):
        folder.get("manifest.json")
