import threading

import pytest
import torch

from distlm.training.state import Writer

from support import checkpoints, rows, tensors, train


def test_it_stores_the_values_as_they_were_when_it_was_started():
    writer, go, values = Writer(), threading.Event(), torch.ones(4)
    writer.start("job", [(values, lambda copy: go.wait() and copy.tolist())] * 2, 2**20)
    values += 1
    assert writer.pieces("job", wait=False) is None
    go.set()
    assert writer.pieces("job", wait=True) == [[1, 1, 1, 1]] * 2


def test_it_holds_no_more_than_its_buffer():
    stored, ahead = [], []

    def parts():
        for number in range(50):
            ahead.append(number - len(stored))
            yield torch.zeros(25), stored.append

    writer = Writer()
    writer.start("job", parts(), 300)
    writer.pieces("job", wait=True)
    assert (len(stored), max(ahead) <= 3) == (50, True)


def test_a_fault_ends_the_writing_and_is_raised():
    writer, stored = Writer(), []
    writer.start("job", [(torch.ones(1), lambda _: 1 / 0), (torch.ones(1), stored.append)], 0)
    with pytest.raises(ZeroDivisionError):
        writer.pieces("job", wait=True)
    assert stored == []


@pytest.mark.slow
@pytest.mark.parametrize("buffer_mib", [0, 1024])
def test_a_checkpoint_taken_on_the_move_is_that_of_a_pause(data, unbroken, tmp_path, buffer_mib):
    train(data, tmp_path / "paused", "train.max_steps=20").ok()
    moving = ["checkpoint.every_steps=20", f"checkpoint.buffer_mib={buffer_mib}", "train.max_steps=39"]
    train(data, tmp_path / "moving", *moving).ok()
    assert tensors(checkpoints(tmp_path / "moving")[0]) == tensors(checkpoints(tmp_path / "paused")[0])
    assert rows(tmp_path / "moving", "loss") == rows(unbroken, "loss")[:39]
