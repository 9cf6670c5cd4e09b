import numpy as np
import pytest
import torch

from distlm.errors import DistlmError
from distlm.step.shard import Shard
from distlm.store.folder import Folder
from distlm.training import state

from support import on_mesh, train_config


def shards(softmax, vocab, data):
    config = train_config(f"softmax={softmax}", "model.features=4", "model.hidden=4")
    return on_mesh(vocab, data, lambda mesh: Shard(config, np.ones(100), mesh), config)


@pytest.mark.parametrize(
    ("softmax", "name", "first"),
    [
        ("sampled", "hidden.layer.weight", 0),
        ("tree", "classes", 0),
        ("exact", "output", 1),
        ("exact", "features", 2),
    ],
)
def test_a_copy_that_differs_in_one_bit_is_an_error(softmax, name, first):
    workers = shards(softmax, 2, 2)
    state.compare_copies([state.copy_digests(each) for each in workers])
    (parameter,) = (each for each in workers[3].parameters if each.name == name)
    parameter.value.view(torch.int32)[-1, -1] ^= 1
    with pytest.raises(DistlmError, match=f"workers {first} and 3 have different copies of {name}"):
        state.compare_copies([state.copy_digests(each) for each in workers])


def test_each_owner_saves_its_own_rows(tmp_path):
    for rank, shard in enumerate(shards("sampled", 2, 2)):
        pieces = [write(values) for values, write in state.parts(shard, Folder(tmp_path), "", False, {})]
        tables = [
            (each["tensor"], each["start"], each["step"]) for each in pieces if "hidden" not in each["tensor"]
        ]
        assert tables == [(name, rank, 4) for name in ("features", "output", "output.words")]
