import numpy as np
import pytest
import torch

from distlm.parallel.ownership import Ownership, positions_in, routes

from support import on_mesh


def test_collectives_stay_on_their_axis():
    def work(mesh):
        mine = torch.tensor([10.0 * mesh.data.rank + mesh.vocab.rank])
        return mesh.vocab.gather(mine).flatten().tolist(), mesh.data.sum(mine).item()

    assert on_mesh(3, 2, work) == [
        ([10 * data, 10 * data + 1, 10 * data + 2], 10 + 2 * vocab) for data in range(2) for vocab in range(3)
    ]


def test_every_member_gets_the_same_bits_at_any_size():
    def parts(size):
        return torch.randn(3, size, 2, generator=torch.Generator().manual_seed(size))

    sizes = [0, 1, 200_001, 5, 65_536, 3]

    def work(mesh):
        for size in sizes:
            assert torch.equal(mesh.vocab.gather(parts(size)[mesh.vocab.rank]), parts(size))
        return [mesh.vocab.sum(parts(size)[mesh.vocab.rank]) for size in sizes]

    for size, first, *others in zip(sizes, *on_mesh(3, 1, work), strict=True):
        torch.testing.assert_close(first, parts(size).sum(0))
        assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("held", [range(0), range(3, 9), range(2, 20, 3), range(25, 20, 4)])
def test_positions_in_a_range_are_its_indices(held):
    rows = np.arange(-3, 30)
    assert positions_in(held, rows).tolist() == [
        held.index(row) if row in held else -1 for row in rows.tolist()
    ]


@pytest.mark.parametrize("total", [1, 2, 101])
def test_rows_come_from_their_owners_and_gradients_go_back(total):
    def wanted(data_shard):
        return np.random.RandomState(data_shard).permutation(total)[: 40 * data_shard]

    def work(mesh):
        ownership, rows = Ownership.dealt(total, mesh), wanted(mesh.data.rank)
        positions, held = (
            positions_in(ownership.shard, rows),
            torch.tensor(ownership.rows, dtype=torch.float32),
        )
        _, route, _ = routes(mesh.data, [positions[::2], positions, positions[:0]])
        arrived, returned = torch.empty(len(route.places)), torch.empty(len(route.requested))
        route.start(arrived, held[route.requested], to_owners=False)()
        assert arrived.tolist() == rows[route.places].tolist()
        assert sorted(arrived.tolist()) == sorted(set(rows.tolist()) & set(ownership.shard))
        route.start(arrived + 1, returned, to_owners=True)()
        return ownership.rows, np.bincount(route.requested, returned.numpy(), len(held))

    sums = np.full(total, np.nan)
    for rows, gradients in on_mesh(2, 3, work):
        sums[list(rows)] = gradients
    uses = np.bincount(np.concatenate([wanted(shard) for shard in range(3)]), minlength=total)
    assert sums.tolist() == (uses * (np.arange(total) + 1)).tolist()
