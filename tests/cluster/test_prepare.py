import gzip
import io
import json
import os
import signal

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hosts import GATEWAY
from servers import S3
from support import distlm, files, made_up_text, manifest, ngram

# These are 20 MB, and so more than a piece. Two marks far apart keep most lines from being near copies.
LINES = [
    f"a{turn} {line} b{turn}"
    for turn, lines in enumerate([made_up_text(1000, words=5000).splitlines()] * 370)
    for line in lines
]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """A file, its copies as JSON Lines and Parquet, and all three prepared in one process."""
    folder = tmp_path_factory.mktemp("text")
    (folder / "a.txt").write_text("\n".join(LINES))
    rows = "\n".join(json.dumps({"text": line}) for line in LINES[:1000])
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    sink = io.BytesIO()
    pq.write_table(
        pa.table({"text": LINES[:200_000]}), sink, 20_000, compression="none", use_dictionary=False
    )
    (folder / "c.parquet").write_bytes(sink.getvalue())
    expected = tmp_path_factory.mktemp("expected")
    distlm("prepare", folder, "--out", expected, "workers=1").ok()
    return folder, expected


def tasks():
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if "".join(each.info["cmdline"] or []).startswith("ray::_execute")
    ]


def test_a_killed_task_is_run_again_and_what_is_not_shared_is_named(cluster, text, tmp_path):
    settings = [f"ray.address={cluster.address}", "workers=4"]
    running = cluster.head.distlm("prepare", text[0], "--out", tmp_path / "data", *settings)
    os.kill(running.until(tasks)[0].pid, signal.SIGKILL)
    running.finish().ok()
    assert files(tmp_path / "data") == files(text[1])

    cluster.head.distlm("prepare", text[0], "--out", "/run/data", *settings).finish().refused(
        "not shared", "workers=1"
    )
    cluster.head.run("cp", text[0] / "b.jsonl.gz", "/run").ok()
    local = cluster.head.distlm("prepare", "/run/b.jsonl.gz", "--out", tmp_path / "other", *settings)
    local.finish().refused("on ", "/run/b.jsonl.gz is not there")


def test_ngrams_are_counted_on_the_cluster_through_a_killed_task(cluster, text, tmp_path):
    settings = [f"ray.address={cluster.address}", "order=3", "memory_mib=256"]
    running = cluster.head.distlm("ngram", text[1], "--out", tmp_path / "model", *settings)
    os.kill(running.until(tasks)[0].pid, signal.SIGKILL)
    running.finish().ok()
    assert files(tmp_path / "model") == files(ngram(text[1], tmp_path / "alone", "order=3"))
    cluster.head.distlm("ngram", text[1], "--out", "/run/model", *settings).finish().refused("not shared")


def test_from_and_to_an_object_store(hosts, text, tmp_path):
    store = S3(tmp_path, GATEWAY)
    try:
        for file in text[0].iterdir():
            store.put(f"corpora/raw/year=1/{file.name}", file.read_bytes())
        hosts.start_head(env=store.env)
        hosts.add("a", env=store.env)
        settings = [f"ray.address={hosts.address}", "workers=2"]
        hosts.head.distlm(
            "prepare", "s3://corpora/raw/*/*.*", "--out", "s3://corpora/data", *settings
        ).finish().ok()
        assert json.loads(store.files.open_input_file("corpora/data/manifest.json").read()) == manifest(
            text[1]
        )
        stored = store.files.get_file_info(pa.fs.FileSelector("corpora/data", recursive=True))
        assert {each.base_name for each in stored if each.is_file} == set(os.listdir(text[1]))

        counting = ["s3://corpora/data", "--out", "s3://corpora/model", "order=3", *settings]
        hosts.head.distlm("ngram", *counting).finish().ok()
        found = hosts.head.distlm("eval", "s3://corpora/model", text[1], "--json").finish().json()
        assert (
            found == distlm("eval", ngram(text[1], tmp_path / "model", "order=3"), text[1], "--json").json()
        )
    finally:
        hosts.power_off()
        store.stop()
