import numpy as np
import pytest
import torch

from distlm.parallel.ownership import Ownership, find_route, positions_in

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


@pytest.mark.parametrize("owned", [[range(5), range(5, 5), range(5, 100)], [range(0), range(2), range(2, 2)]])
def test_each_owner_gets_its_ranges_sum_and_sends_its_result_to_all(owned):
    terms = torch.randn(3, owned[-1].stop, generator=torch.Generator().manual_seed(0))

    def work(mesh):
        values, mine = terms[mesh.data.rank].clone(), owned[mesh.data.rank]
        mesh.data.start_sum_to_owners(values, owned)()
        values[mine.start : mine.stop] *= 2
        mesh.data.send_from_owners(values, owned)
        return values

    for found in on_mesh(1, 3, work):
        torch.testing.assert_close(found, 2 * terms.sum(0))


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
        lists, widths = [positions[::2], positions, positions[:0]], [3, 1, 2]
        route = find_route(mesh.data, lists, widths)
        served, arrived = torch.empty(sum(route.served)), torch.empty(sum(route.wanted))
        for (requested, offsets), width in zip(route.requests, widths, strict=True):
            served[offsets[:, None] + np.arange(width)] = held[requested, None] + torch.arange(width) / 4
        before = mesh.data.traffic.collectives
        route.start(arrived, served, to_owners=False)()
        assert mesh.data.traffic.collectives == before + 1
        assert (route.offsets[1] >= 0).tolist() == [row in ownership.shard for row in rows.tolist()]
        for asked, offsets, width in zip([rows[::2], rows], route.offsets, widths, strict=False):
            assert (arrived[offsets[offsets >= 0] + width - 1] - (width - 1) / 4).tolist() == asked[
                offsets >= 0
            ].tolist()
        route.start(arrived + 1, served, to_owners=True)()
        requested, offsets = route.requests[1]
        return ownership.rows, np.bincount(requested, served[offsets].numpy(), len(held))

    sums = np.full(total, np.nan)
    for rows, gradients in on_mesh(2, 3, work):
        sums[list(rows)] = gradients
    uses = np.bincount(np.concatenate([wanted(shard) for shard in range(3)]), minlength=total)
    assert sums.tolist() == (uses * (np.arange(total) + 1)).tolist()
