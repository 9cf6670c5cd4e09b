import logging
import multiprocessing
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from distlm.kernels import library
from distlm.kernels.elementwise import plus_product, times
from distlm.kernels.tape import Tape


def mixing(phases=30, tasks=7):
    """Return a tape in which each task reads what another wrote in the phase before, and its values."""
    tape, values = Tape(), np.ones((2, tasks, 50), np.float32)
    for phase in range(phases):
        for task in range(tasks):
            with tape.task():
                source = values[phase % 2]
                plus_product(values[1 - phase % 2, task], 0.01 * task, source[(task + phase) % tasks], 0.99)
        tape.barrier()
    return tape, values


def replayed(threads, times=200):
    tape, values = mixing()
    seen = []
    tape.call(lambda: seen.append(values.tobytes()))
    for _ in range(times):
        tape.run(threads)
    return seen


@pytest.mark.parametrize("threads", [2, 3, 9])
def test_barriers_hold_on_any_number_of_threads(threads):
    assert replayed(threads) == replayed(1)


def test_callers_can_share_a_team():
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(replayed, [2] * 3)) == [replayed(1)] * 3


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_starts_its_own_threads():
    expected = replayed(3, 5)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(replayed, (3, 5)).get(60) == expected


def test_idle_threads_sleep():
    replayed(5, 1)
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


def test_a_task_runs_only_while_its_item_is_counted():
    tape, values, count = Tape(), np.zeros(4, np.float32), np.zeros(1, np.int64)
    for item in range(4):
        with tape.task(item, count):
            plus_product(values[item : item + 1], values[item : item + 1], 1.0, 1.0)
    for count[0] in (0, 3, 1):
        tape.run(2)
    assert values.tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize("threads", [1, 4])
def test_skipping_a_run_of_tasks_loses_none_of_the_others(threads):
    tape, values, counts = Tape(), np.zeros((3, 2, 50, 1), np.float32), np.zeros((2, 1), np.int64)
    for phase in values:
        for run, count in zip(phase, counts, strict=True):
            for item, value in enumerate(run):
                with tape.task(item, count):
                    plus_product(value, value, 1.0, 1.0)
        tape.barrier()
    expected = np.zeros((2, 50))
    for counts[:] in np.random.RandomState(0).randint(52, size=(300, 2, 1)):
        tape.run(threads)
        expected += np.arange(50) < counts
    assert (values[..., 0] == expected).all()


def test_denormals_are_flushed_in_a_tape_and_nowhere_else():
    tape, product = Tape(), np.ones(1, np.float32)
    with tape.task():
        times(product, 1e-20, 1e-20)
    tape.run(1)
    assert product[0] == 0 or not library.host().is_x86
    assert np.float32(1e-20) * np.float32(1e-20) > 0


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Give the library an empty cache and an instant compiler. Return the targets that it compiles."""
    targets, code = [], library._cached(library.host())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "compile_kernels", lambda target: targets.append(target) or code)
    return targets


def test_each_processor_compiles_once_and_says_so(compiled, caplog):
    here, other = library.host(), library.host()._replace(features="")
    with caplog.at_level(logging.INFO, "distlm"):
        for target in (here, other, here, other):
            library.Library(target)
    assert compiled == [here, other]
    assert caplog.text.count("compiling") == 2


def test_a_copy_of_the_code_in_another_folder_finds_the_cache_until_it_is_changed(
    compiled, monkeypatch, tmp_path
):
    library.Library(library.host())
    monkeypatch.setattr(library, "_FOLDER", shutil.copytree(library._FOLDER, tmp_path / "job"))
    library.Library(library.host())
    assert len(compiled) == 1
    (tmp_path / "job/language.py").write_text("# changed")
    library.Library(library.host())
    assert len(compiled) == 2


def test_a_damaged_cache_is_replaced(compiled, tmp_path):
    library.Library(library.host())
    (file,) = (tmp_path / "distlm").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    library.Library(library.host())
    library.Library(library.host())
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_gets_a_warning(compiled, tmp_path, caplog):
    (tmp_path / "distlm").write_text("a file in the way")
    assert "multiply" in library.Library(library.host()).entries
    assert "XDG_CACHE_HOME" in caplog.text
