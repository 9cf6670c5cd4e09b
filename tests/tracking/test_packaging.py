"""Exported model folders, and MLflow models."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from mlflow import MlflowClient

from support import checkpoints, distlm, files, perplexity, train, wait_until

TEXTS = ["w1 w2 w3", "", None, "007", "w1 martian"]
_PREDICT = """
import json, sys, mlflow, pandas
model, texts = mlflow.pyfunc.load_model(sys.argv[1]), json.loads(sys.argv[2])
found = model.predict(pandas.DataFrame({"text": texts}))
assert model.predict(texts).equals(found)
assert model.predict({"id": list(map(str, range(len(texts)))), "text": texts}).equals(found)
assert model.predict(pandas.DataFrame({"id": "u1", "text": texts})).equals(found)
assert model.predict(texts[0]).equals(found[:1].astype({"perplexity": float, "bits_per_byte": float}))
assert model.predict(texts, params={"share_unknown": False}).log10_prob.sum() > found.log10_prob.sum()
print(found.to_json(orient="records"))
"""


def expected(model, folder):
    (folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    return list(map(pytest.approx, distlm("score", model, folder / "texts.jsonl").json_lines()))


def predicted(uri, **env):
    command = [sys.executable, "-c", _PREDICT, uri, json.dumps(TEXTS)]
    return json.loads(subprocess.check_output(command, env=os.environ | env))


def test_a_compact_model_scores_the_same_without_the_optimisers_state(data, unbroken, tmp_path):
    checkpoint = checkpoints(unbroken)[-1]
    distlm("export", checkpoint, "--out", tmp_path / "model").ok()
    assert perplexity(tmp_path / "model", data) == perplexity(checkpoint, data)
    assert not list((tmp_path / "model").glob("training*"))
    assert sum(map(len, files(tmp_path / "model").values())) < 0.5 * sum(map(len, files(checkpoint).values()))
    distlm("export", checkpoint, "--out", tmp_path / "model").refused("already has")


@pytest.mark.cluster
def test_mlflow_loads_and_serves_an_export(models, tmp_path):
    model, scores = tmp_path / "model", expected(models["mixture"], tmp_path)
    distlm("export", models["mixture"], "--format", "mlflow", "--out", model).ok()
    assert not list(model.rglob("*.pkl"))
    assert predicted(model) == scores

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener, body = urllib.request.build_opener(urllib.request.ProxyHandler({})), json.dumps({"inputs": TEXTS})
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations", body.encode(), {"Content-Type": "application/json"}
    )

    def answer():
        assert server.poll() is None
        with suppress(ConnectionError, urllib.error.URLError):
            return json.load(opener.open(request))

    command = ["mlflow", "models", "serve", "-m", model, "--env-manager", "local", "--port", str(port)]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with subprocess.Popen(command, env=env, cwd=tmp_path, start_new_session=True) as server:
        try:
            assert wait_until(answer, 240)["predictions"] == scores
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_finished_run_registers_its_model_once(data, store, tmp_path):
    run, client = tmp_path / "run", MlflowClient(store)
    result = train(
        data, run, "tracking.enabled=true", f"tracking.uri={store}", "tracking.register_as=lm"
    ).ok()
    assert "warning" not in result.err
    distlm("sync", run).ok()
    (version,) = client.search_model_versions("name = 'lm'")
    assert version.run_id == json.loads((run / "mlflow.json").read_text())[store]
    assert client.get_run(version.run_id).info.status == "FINISHED"
    assert predicted("models:/lm/1", MLFLOW_TRACKING_URI=store) == expected(run, tmp_path)
    train(data, tmp_path / "other", "tracking.log_model=true").refused("tracking.enabled")
