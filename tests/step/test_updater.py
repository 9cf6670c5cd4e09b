import pytest
import torch

from distlm.model.parameter import ALL, Parameter
from distlm.parallel.ownership import Ownership
from distlm.step.optimizers import AdamW, Sgd
from distlm.step.schedule import Rate
from distlm.step.updater import Updater

from support import on_mesh


@pytest.mark.parametrize(("data", "by_row"), [(1, False), (2, False), (1, True)])
def test_a_weight_with_two_uses_is_updated_once(data, by_row):
    def work(mesh):
        parameter = Parameter("tied", torch.zeros(4, 2), Ownership.whole(4), ALL, tied=True)
        parameter.moments = {name: torch.zeros(4, 2) for name in AdamW.moments}
        updater = Updater([parameter.update_by_row() if by_row else parameter], AdamW(), mesh.data)
        updater.set_rate(Rate(1, 0.5, 1.0))
        if by_row:
            updater.add_rows(parameter, torch.tensor([0, 1]), torch.ones(2, 2))
        else:
            updater.add_block(parameter, slice(0, 2), torch.ones(2, 2))
        updater.add_rows(parameter, torch.tensor([1, 3]), torch.full((2, 2), -3.0))
        updater.finish()
        return parameter.value[:, 0].tolist(), parameter.moments["mean"][:, 0].tolist()

    for value, mean in on_mesh(1, data, work):
        assert value == pytest.approx([-0.5, 0.5, 0, 0.5])  # Adam's first step is the gradient's sign.
        assert mean == pytest.approx([0.1 * data * gradient for gradient in (1, -2, 0, -3)])


def test_a_dense_sum_starts_while_later_blocks_are_still_to_come(monkeypatch):
    monkeypatch.setattr("distlm.step.buckets.BUCKET_BYTES", 4 * 25)

    def work(mesh):
        parameter, started = Parameter("output", torch.zeros(100, 1), Ownership.whole(100), ALL), []
        updater = Updater([parameter], Sgd(), mesh.data)
        updater.set_rate(Rate(1, 1.0, 1.0))
        rows = (20, 50)[mesh.data.rank]  # Data shards need not cut the same tiles.
        for start in range(0, 100, rows):
            updater.add_block(parameter, slice(start, start + rows), torch.ones(rows, 1))
            started.append(mesh.data.traffic.collectives)
        updater.finish()
        assert (parameter.value == -2).all()
        return started

    assert on_mesh(1, 2, work) == [[0, 1, 2, 3, 4], [2, 4]]
