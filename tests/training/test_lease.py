import shutil
import time

import pytest

from distlm.errors import DistlmError, UserError
from distlm.store.folder import Folder
from distlm.training import lease
from distlm.training.lease import Lease

from support import status, wait_until


def leave_running(run, heartbeat):
    run.put_json("status.json", {"state": "running", "heartbeat": heartbeat, "restarts": 0, "writer": {}})


@pytest.mark.slow
def test_a_second_writer_is_refused_until_the_first_lets_go(tmp_path):
    first = Lease(Folder(tmp_path))
    first.report(step=7)
    with pytest.raises(UserError, match="is being trained by process"):
        Lease(Folder(tmp_path))
    assert (status(tmp_path)["state"], status(tmp_path)["step"]) == ("running", 7)
    first.release("paused")
    Lease(Folder(tmp_path)).release("finished")
    assert (status(tmp_path)["state"], status(tmp_path)["restarts"]) == ("finished", 0)


def test_a_lapsed_lease_reads_as_failed(tmp_path):
    leave_running(Folder(tmp_path), time.time() - 11)
    assert status(tmp_path)["state"] == "failed"


@pytest.mark.parametrize("clock_ahead", [0, 3600])
def test_a_dead_writers_lease_lapses_whatever_its_clock_said(tmp_path, monkeypatch, clock_ahead):
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 0.3)
    monkeypatch.setattr(lease, "_WATCH_SECONDS", 0.3)
    leave_running(Folder(tmp_path), time.time() + clock_ahead)
    Lease(Folder(tmp_path)).release("paused")
    assert status(tmp_path)["restarts"] == 1


@pytest.mark.slow
def test_a_superseded_writer_stops_and_writes_no_more(tmp_path):
    held = Lease(Folder(tmp_path))
    leave_running(Folder(tmp_path), 123)
    wait_until(lambda: not held._heartbeats.is_alive())
    with pytest.raises(DistlmError, match="taken over"):
        held.report(step=1)
    held.release("failed")
    assert Folder(tmp_path).get_json("status.json")["heartbeat"] == 123


@pytest.mark.parametrize("content", ["{}", "[]", '{"state": "running"}'])
def test_a_status_of_another_shape_counts_as_lost(unbroken, tmp_path, content):
    (shutil.copytree(unbroken, tmp_path / "run") / "status.json").write_text(content)
    assert status(tmp_path / "run")["error"] == "its status.json is lost"
