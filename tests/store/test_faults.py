import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from distlm.data.tables import TableFile
from distlm.errors import DamagedError, Unreachable, UserError
from distlm.store import filesystems
from distlm.store.folder import Folder
from distlm.training.worker import Worker

from drills import assert_same
from support import SMALL, rows, status, train

SHARD = "train-00000.parquet"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(filesystems, "_LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(filesystems, "_POLL_SECONDS", 0.1)
    monkeypatch.setattr(Folder(".")._volume, "_gave_up_at", -float("inf"))


def failing(honest, *numbers):
    """`honest`, after one failure with each error number."""
    left = list(numbers)

    def call(*arguments, **options):
        if left:
            raise OSError(number := left.pop(), os.strerror(number))
        return honest(*arguments, **options)

    return call


@pytest.mark.parametrize(
    ("error", "passes"),
    [
        (OSError(errno.ESTALE, "Stale file handle"), True),
        (OSError("Error reading bytes from file. Detail: [errno 5] Input/output error"), True),
        (OSError("AWS Error SLOW_DOWN during GetObject operation"), True),
        (OSError("google::cloud::Status(UNAVAILABLE: Retry policy exhausted)"), True),
        (OSError(errno.EACCES, "google::cloud::Status(PERMISSION_DENIED: no)"), False),
        (FileNotFoundError(errno.ENOENT, "google::cloud::Status(NOT_FOUND: no)"), False),
        (OSError("could not verify page integrity, CRC checksum verification failed"), False),
        (OSError(errno.ENOSPC, "No space left on device"), False),
    ],
)
def test_errors_are_sorted(error, passes):
    assert filesystems.may_pass(error) == passes


def test_a_busy_service_is_not_the_users_mistake():
    busy, absent = OSError("AWS Error SLOW_DOWN"), OSError("AWS Error NETWORK_CONNECTION: curlCode: 7")
    assert filesystems.service_mistake(busy, "it", has_answered=False) is None
    assert filesystems.service_mistake(absent, "it", has_answered=True) is None
    assert "cannot be reached" in str(filesystems.service_mistake(absent, "it", has_answered=False))


def test_a_write_outlasts_passing_faults(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(os.fsync, errno.EIO, errno.ESTALE))
    Folder(tmp_path).put_chunks("name", lambda: [b"a", bytes(2**21), b"z"])
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"a" + bytes(2**21) + b"z"]


def test_a_stream_goes_on_after_its_handle_goes_stale(tmp_path):
    (tmp_path / "name").write_bytes(content := os.urandom(3 * 2**20))
    with Folder(tmp_path / "name").stream() as stream:
        start, stale = stream.read(5), stream.raw._file
        stream.raw._file = type("Stale", (), {"size": stale.size, "read_at": failing(None, errno.ESTALE)})
        assert start + stream.read() == content


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES])
def test_a_folder_that_takes_no_writes_is_explained(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "mkdir", failing(None, number))
    with pytest.raises(UserError, match="out/name cannot be written, as "):
        Folder(tmp_path / "out").put("name", b"")


@pytest.mark.slow
def test_a_save_that_hangs_is_given_up(tmp_path, monkeypatch):
    mended = threading.Event()
    monkeypatch.setattr(filesystems, "DEADLINE_SECONDS", 0.5)
    monkeypatch.setattr(os, "fsync", lambda _: mended.wait())
    with pytest.raises(Unreachable, match="a request hangs"):
        Folder(tmp_path).put("name", b"content")
    assert list(tmp_path.iterdir()) == []
    mended.set()


@pytest.mark.slow
def test_a_pipe_or_slow_content_is_no_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(filesystems, "DEADLINE_SECONDS", 0.3)
    os.mkfifo(tmp_path / "pipe")
    threading.Timer(0.5, (tmp_path / "pipe").write_bytes, [b"late"]).start()

    def chunks():
        with Folder(tmp_path / "pipe").stream() as stream:
            yield stream.read()

    Folder(tmp_path).put_chunks("name", chunks)
    assert (tmp_path / "name").read_bytes() == b"late"


@pytest.mark.slow
def test_a_killed_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    write = """
import sys
from distlm.store.folder import Folder
def chunks():
    yield bytes(2**21)
    print(flush=True)
    input()
Folder(sys.argv[1]).put_chunks("name", chunks)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    killed, live = (subprocess.Popen([sys.executable, "-c", write, tmp_path], **pipes) for _ in range(2))
    assert killed.stdout.readline() == live.stdout.readline() == b"\n"
    killed.kill()
    killed.communicate()
    old, recent = (tmp_path / f".draft-00000000-{pid}-00000000" for pid in (1, killed.pid))  # another host's
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    Folder(tmp_path).put("other", b"")
    live.communicate(b"\n")
    assert sorted(os.listdir(tmp_path)) == [recent.name, "name", "other"]


def test_a_shard_is_damaged_only_if_its_content_or_its_absence_says_so(data, tmp_path, monkeypatch):
    monkeypatch.setattr(filesystems, "RETRY_SECONDS", 0.3)
    monkeypatch.setattr(filesystems, "MISSING_SECONDS", 0.1)
    file = TableFile(Folder(tmp_path / SHARD), "mend it", is_listed=True)
    with pytest.raises(Unreachable, match="whole folder is missing"):
        file.read()
    shutil.copy(data / "manifest.json", tmp_path)
    with pytest.raises(DamagedError, match="is missing, though the manifest lists it"):
        file.read()
    content = bytearray((data / SHARD).read_bytes())
    content[len(content) // 2] ^= 1
    (tmp_path / SHARD).write_bytes(content)
    monkeypatch.setattr(time, "sleep", None)  # Damage is not waited for.
    with pytest.raises(DamagedError, match="damaged; mend it"):
        file.read()
    monkeypatch.setattr(Folder, "open", failing(None, errno.EMFILE))
    with pytest.raises(OSError, match="Too many open files"):
        file.read()


def test_a_run_waits_for_a_shard_that_is_away(data, unbroken, tmp_path, monkeypatch):
    copy = shutil.copytree(data, tmp_path / "data")
    away = (copy / SHARD).rename(tmp_path / "away")
    monkeypatch.setattr(filesystems.log, "warning", lambda *_: away.exists() and away.rename(copy / SHARD))
    train(copy, tmp_path / "run").ok()
    assert not away.exists()
    assert_same(tmp_path / "run", unbroken)


def fail_reading(monkeypatch, name, after, fault):
    """Make every read of a shard call `fault`, but for the first few."""
    honest, reads = TableFile.read, []

    def read(table, *arguments, **options):
        if table._file.name == name and len(reads) >= after:
            table._file.with_retries(fault)
        reads.extend([table] if table._file.name == name else [])
        return honest(table, *arguments, **options)

    monkeypatch.setattr(TableFile, "read", read)


def damage():
    raise DamagedError("it is damaged")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "after", "fault", "code"),
    [
        (SHARD, 1, failing(None, *[errno.EIO] * 10**4), 1),
        (SHARD, 1, damage, 2),
        ("valid-00000.parquet", 0, failing(None, *[errno.ESTALE] * 10**4), 1),
    ],
)
def test_a_run_saves_before_it_gives_up(data, unbroken, tmp_path, monkeypatch, name, after, fault, code):
    with monkeypatch.context() as patch:
        patch.setattr(filesystems, "RETRY_SECONDS", 0.1)
        fail_reading(patch, name, after, fault)
        result = train(data, tmp_path, "checkpoint.every_seconds=null")
    assert (result.code, "delete" in result.err) == (code, False), result.err
    epoch = rows(unbroken, "valid_perplexity")[0][0]
    assert f"resuming from step {epoch}" in train(data, tmp_path).ok().err
    assert_same(tmp_path, unbroken)


@pytest.mark.slow
def test_a_signal_is_obeyed_while_a_run_waits_for_its_data(data, tmp_path, monkeypatch):
    mended, honest = threading.Event(), Worker.load_batches

    def load_batches(worker, step, seconds):
        if step > 1:
            signal.raise_signal(signal.SIGTERM)
        return honest(worker, step, seconds)

    fail_reading(monkeypatch, SHARD, 1, mended.wait)
    monkeypatch.setattr(Worker, "load_batches", load_batches)
    assert train(data, tmp_path).code == 75
    mended.set()
    assert status(tmp_path)["checkpoint"]["step"] == rows(tmp_path, "loss")[-1][0]


@pytest.mark.slow
def test_a_read_that_hangs_does_not_keep_the_process_alive(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / SHARD).unlink()
    os.mkfifo(copy / SHARD)  # Opening it blocks in the kernel, as on a hung mount.
    program = "import distlm.cli, distlm.store.filesystems as f; f.DEADLINE_SECONDS = 2; distlm.cli.main()"
    command = [sys.executable, "-c", program, "train", copy, "--run", tmp_path / "run", *SMALL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, f"{SHARD} has not answered for 2 s" in result.stderr) == (1, True), (
        result.stderr
    )
