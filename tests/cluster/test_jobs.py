"""Jobs on a real head with its dashboard. The cluster has Ray and torch, and no distlm of its own."""

import json

import pytest

from drills import SETTINGS, TWO_HOSTS
from hosts import GATEWAY, Running
from servers import S3
from support import DISTLM, ENDLESS, ROOT, example_plugin, rows, status


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"), GATEWAY)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def cloud(hosts, without_distlm, s3):
    hosts.start_head(dashboard=True, env=without_distlm | s3.env)
    hosts.add("a", "b", env=without_distlm | s3.env)
    assert "No module named distlm" in hosts.head.distlm("--version").finish().err
    yield hosts
    hosts.power_off()


def submit(cloud, *arguments, cwd=None, **env):
    return Running([*DISTLM, "submit", "--address", cloud.dashboard, *arguments], cloud.env | env, cwd)


def ray_job(cloud, action, *arguments, cwd=None):
    return Running(
        ["env", "ray", "job", action, "--address", cloud.dashboard, *arguments], cloud.env, cwd
    ).finish()


def test_a_job_gets_the_package_the_configs_and_its_arguments_as_text(cloud, data, on_two_hosts, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text("hidden: 12\n")
    (tmp_path / "env.yaml").write_text("env_vars: {MLFLOW_EXPERIMENT_NAME: jobs}\n")
    run = tmp_path / "a run; $(touch oops) 'é'"
    command = ["train", data, "--run", run, "--config-dir=conf", "model=mine", *SETTINGS, *TWO_HOSTS]
    job = submit(cloud, "--runtime-env", "env.yaml", "--", *command, "tracking.enabled=true", cwd=tmp_path)
    result = job.finish().ok()
    assert "validation perplexity" in result.out
    assert "on its own head" in result.out
    assert rows(run, "loss") == rows(on_two_hosts, "loss")


def test_a_job_gets_its_plugins(cloud, data, tmp_path):
    command = ["train", data, "--run", tmp_path / "run", *SETTINGS, *TWO_HOSTS, "model.encoder=residual"]
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/more.py").touch()
    env = example_plugin(tmp_path) | {"DISTLM_PLUGINS": "residual,mine.more"}
    submit(cloud, "--", *command, **env).finish().ok()
    assert len({worker["node"] for worker in status(tmp_path / "run")["workers"]}) == 2
    assert rows(tmp_path / "run", "loss")[-1][1] < rows(tmp_path / "run", "loss")[0][1]


def test_a_job_returns_its_exit_code(cloud):
    result = submit(cloud, "--submission-id", "taken", "--", "status", "/nowhere").finish()
    assert (result.code, "/nowhere is not a run folder" in result.out) == (2, True)
    submit(cloud, "--submission-id", "taken", "--", "status", "/nowhere").finish().refused(
        "taken", "--submission-id"
    )


def test_a_wrong_token_or_address_is_refused(cloud):
    submit(cloud, "--", "status", "x", RAY_AUTH_TOKEN="wrong").finish().refused("RAY_AUTH_TOKEN")
    for address in (f"{cloud.head.address}:9", cloud.address):
        submit(cloud, "--address", address, "--", "status", "x").finish().refused("--address")


def test_a_stopped_job_saves_and_goes_on(cloud, data, tmp_path):
    long = ["train", data, *SETTINGS, *TWO_HOSTS, *ENDLESS, "checkpoint.every_steps=null", "--run"]
    run = tmp_path / "run"
    job = submit(cloud, "--submission-id", "long", "--", *long, run)
    job.until(lambda: rows(run, "loss"))
    ray_job(cloud, "stop", "long").ok()
    assert job.finish().code == 75
    step = rows(run, "loss")[-1][0]
    assert (status(run)["state"], status(run)["checkpoint"]["step"]) == ("paused", step)

    limit = f"train.max_steps={step + 20}"
    submit(cloud, "--", *long, tmp_path / "unbroken", limit).finish().ok()
    name = submit(cloud, "--no-wait", "--", *long, run, limit).finish().ok().out.strip()
    assert f"resuming from step {step:,}" in ray_job(cloud, "logs", "--follow", name).ok().out
    assert rows(run, "loss") == rows(tmp_path / "unbroken", "loss")


def test_plain_ray_job_submit_works_but_not_into_its_working_folder(cloud, data, on_two_hosts, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/notes.txt").write_text("sent with the job\n")
    installed = json.dumps({"env_vars": {"INSTALLED": "1"}})
    train = [
        "--runtime-env-json",
        installed,
        "--working-dir",
        ".",
        "--",
        "distlm",
        "train",
        data,
        *SETTINGS,
        *TWO_HOSTS,
    ]
    refused = ray_job(cloud, "submit", *train, "--run", "run", cwd=tmp_path / "work")
    assert "inside the job's working folder" in refused.out
    ray_job(cloud, "submit", *train, "--run", tmp_path / "run", cwd=tmp_path / "work").ok()
    assert rows(tmp_path / "run", "loss") == rows(on_two_hosts, "loss")


def test_the_ready_jobs_run(cloud, s3, data):
    def script(name, *arguments):
        return Running([ROOT / "jobs" / name, cloud.dashboard, *arguments], cloud.env).finish(900).ok()

    s3.put("corpora/text.txt", (data.parent / "text.txt").read_bytes())
    quick = ["model.features=8", "model.hidden=8", "train.epochs=1", "tracking.enabled=false"]
    found = script(
        "prepare-train.sh", "s3://corpora/text.txt", "s3://corpora/study", *quick, "vocab.max_size=57"
    )
    assert "a vocabulary of 57" in found.out
    assert "perplexity" in found.out
    prepared = "s3://corpora/study/data"
    script("sweep.sh", prepared, "s3://corpora/sweep", *quick, "seed=0", "optimizer.lr=0.003,0.006")
    grid = ["bench.layouts=[2x1]", "bench.repeats=1", "bench.seconds=0.2", "bench.baselines=[]"]
    script("bench.sh", prepared, "s3://corpora/scaling", *quick, *grid)
    found = script(
        "scaling.sh",
        prepared,
        "s3://corpora/law",
        "tracking.enabled=false",
        "model.features=4,8",
        "train.tokens=2k",
    )
    assert "kn5" in found.out and "test perplexity" in found.out
    for name in (
        "study/run/best/manifest.json",
        "sweep/report.csv",
        "scaling/results.csv",
        "law/report/frontier.png",
    ):
        assert s3.files.get_file_info(f"corpora/{name}").size
