import platform
from pathlib import Path

import pytest
import torch

from distlm.parallel import memory_link
from distlm.parallel.memory_link import MemoryLink
from distlm.parallel.network_link import NetworkLink

from support import on_mesh, wait_until

SHARES_MEMORY = platform.machine() == "x86_64" and Path("/dev/shm").is_dir()


@pytest.mark.parametrize("one_node", [False, True])
def test_collectives_stay_on_their_axis(one_node):
    def work(mesh):
        assert type(mesh.vocab.link) is (MemoryLink if one_node and SHARES_MEMORY else NetworkLink)
        mine = torch.tensor([10.0 * mesh.data.rank + mesh.vocab.rank])
        return mesh.vocab.gather(mine).flatten().tolist(), mesh.data.sum(mine).item()

    assert on_mesh(3, 2, work, one_node) == [
        ([10 * data, 10 * data + 1, 10 * data + 2], 10 + 2 * vocab) for data in range(2) for vocab in range(3)
    ]
    wait_until(lambda: not list(Path("/dev/shm").glob("distlm-*")), 10)  # another test may be connecting


@pytest.mark.parametrize("one_node", [False, True])
def test_every_member_gets_the_same_bits_at_any_size(one_node):
    def parts(size):
        return torch.randn(3, size, 2, generator=torch.Generator().manual_seed(size))

    sizes = [0, 1, 200_001, 5, 65_536, 3]

    def work(mesh):
        for size in sizes:
            assert torch.equal(mesh.vocab.gather(parts(size)[mesh.vocab.rank]), parts(size))
        return [mesh.vocab.sum(parts(size)[mesh.vocab.rank]) for size in sizes]

    for size, first, *others in zip(sizes, *on_mesh(3, 1, work, one_node), strict=True):
        torch.testing.assert_close(first, parts(size).sum(0))
        assert all(torch.equal(first, other) for other in others)


def test_gloo_takes_over_where_memory_cannot_be_shared(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_link, "_FOLDER", tmp_path / "absent")
    results = on_mesh(2, 1, lambda mesh: (type(mesh.vocab.link), mesh.vocab.sum(torch.ones(1)).item()), True)
    assert results == [(NetworkLink, 2)] * 2
