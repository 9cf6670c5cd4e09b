"""A child can do whatever another thread of its parent was in the middle of at the fork."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import distlm as package
from distlm.config import compose
from distlm.kernels import library
from distlm.kernels.tape import Tape
from distlm.scoring import scorer

from support import train

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


@pytest.fixture
def forked_inside(monkeypatch):
    """Fork while a thread's `action` is stopped at the function `owner.name`, and do it in the child too."""

    def run(owner, name, action):
        original, arrived, forked = getattr(owner, name), threading.Event(), threading.Event()

        def stopping_once(*arguments, **options):
            if not arrived.is_set():
                arrived.set()
                forked.wait(0.3)  # A fork may wait for this thread to go on.
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, stopping_once)
        reader, writer = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=lambda: writer.send(in_a_thread(action)))
        with ThreadPoolExecutor(1) as thread:
            in_parent = thread.submit(action)
            assert arrived.wait(60)
            child.start()
            forked.set()
            try:
                assert reader.poll(60), "the child hangs"
                return in_parent.result(), reader.recv(), thread.submit(action).result(60)
            finally:
                child.kill()
                child.join()

    return run


def in_a_thread(action):
    """A new thread may get the id of one that the fork lost, and with it the locks, so both threads try."""
    action()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).result()


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork") / "run"
    train(data, folder, "softmax.normalizer_penalty=1").ok()
    return folder


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("is_first_use", [False, True])
def test_scoring(run, forked_inside, fast, is_first_use):
    expected = package.load(run, fast=fast).score("w1 w2 w3")
    score = partial(package.load(run, fast=fast).score, "w1 w2 w3")
    if not is_first_use:
        score()
    assert forked_inside(Tape, "run", score) == (expected,) * 3


def test_a_cached_property(run, forked_inside):
    def score():
        return package.load(run).score("w1 w2 w3")

    assert forked_inside(scorer, "predictor_of", score) == (score(),) * 3


@pytest.mark.slow
def test_loading_the_kernels(forked_inside, monkeypatch):
    expected = sorted(library.load().entries)
    monkeypatch.setattr(library, "_loaded", None)
    assert forked_inside(library, "_cached", lambda: sorted(library.load().entries)) == (expected,) * 3


@pytest.mark.slow
def test_composing_settings(forked_inside):
    def hidden():
        with compose.private_hydra(["model"]):
            return compose.hydra.compose("model/mlp9").model.hidden

    assert forked_inside(compose.hydra, "compose", hidden) == (100,) * 3
