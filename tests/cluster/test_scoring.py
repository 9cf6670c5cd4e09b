import json

import pytest

from hosts import GATEWAY
from servers import S3
from support import distlm, made_up_text


def test_other_hosts_score_from_and_to_an_object_store(hosts, models, tmp_path_factory, tmp_path):
    (tmp_path / "text").write_text(made_up_text(50))
    expected = distlm("score", models["mixture"], tmp_path / "text").json_lines()
    store = S3(tmp_path_factory.mktemp("s3"), GATEWAY)
    try:
        for name in "ab":
            store.put(f"corpora/raw/{name}.txt", (tmp_path / "text").read_bytes())
        hosts.start_head(env=store.env)
        hosts.add("a", env=store.env)
        hosts.head.distlm("export", models["mixture"], "--out", "s3://corpora/model").finish().ok()
        command = ["score", "s3://corpora/model", "s3://corpora/raw", "--out", "s3://corpora/scored"]
        hosts.head.distlm(*command, f"ray.address={hosts.address}").finish().ok()
        for name in "ab":
            lines = store.files.open_input_file(f"corpora/scored/{name}.txt.jsonl").read().splitlines()
            assert [{key: row[key] for key in expected[0]} for row in map(json.loads, lines)] == list(
                map(pytest.approx, expected)
            )
        assert "2 of 2 files are already scored" in hosts.head.distlm(*command).finish().ok().err
    finally:
        hosts.power_off()
        store.stop()
