"""What is refused without a cluster. `tests/cluster/test_jobs.py` has the rest."""

from support import distlm, train

NOWHERE = ["--address", "http://127.0.0.1:9"]


def test_bad_jobs_are_refused(tmp_path):
    distlm("submit", *NOWHERE, "--", "rm", "x").refused("a distlm command", "train")
    secret = distlm("submit", *NOWHERE, "--", "status", "s3://key:hunter2@bucket/run")
    secret.refused("credentials")
    assert "hunter2" not in secret.err
    (tmp_path / "env.yaml").write_text("- a list\n")
    distlm("submit", *NOWHERE, "--runtime-env", tmp_path / "env.yaml", "--", "status", "x").refused(
        "env.yaml"
    )
    distlm("submit", "--address", "ray://head:10001", "--", "status", "x").refused("http://HEAD:8265")


def test_an_output_that_ray_would_evict_is_refused(data, tmp_path, monkeypatch):
    folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_0"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    train(data, "run").refused("working folder")
    distlm("prepare", data.parent / "text.txt", "--out", "data").refused("working folder")
    assert list(folder.iterdir()) == []
