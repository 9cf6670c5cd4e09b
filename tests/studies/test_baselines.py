import pytest

from distlm.data.dataset import Dataset
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext
from distlm.store.folder import Folder
from distlm.studies.baselines import BASELINES
from distlm.training.worker import Worker

from support import train_config


@pytest.mark.slow
def test_the_one_process_baselines_learn_the_same_thing(data):
    config = train_config("model=mlp7", "train.batch_size=200", "optimizer.lr=0.01")
    plain, chunked = (
        BASELINES[name](WorkerContext(Layout()), config, Dataset(Folder(data))).train(range(1, 31)).losses
        for name in ("cross_entropy", "chunked")
    )
    assert plain == pytest.approx(chunked, rel=1e-3)
    assert plain[-1] < 0.85 * plain[0]


@pytest.mark.slow
def test_the_sparse_baseline_takes_distlms_own_steps(data):
    settings = "model=mlp7 softmax=sampled softmax.samples=30 optimizer.schedule=inverse optimizer.slowdown=0"
    steady = "optimizer.warmup_steps=0 optimizer.weight_decay=0 optimizer.lr=0.01 train.count_floor=0"
    arguments = WorkerContext(Layout()), train_config(*f"{settings} {steady}".split()), Dataset(Folder(data))
    ours, baseline = Worker(*arguments), BASELINES["sparse"](*arguments)
    shard = ours._shard
    baseline.loss.network.hidden.load_state_dict(shard.encoder.state_dict())
    for (weights, *_), table in zip(baseline._tables, (shard.parameters[0], shard.output.table), strict=True):
        weights.copy_(table.value)
    assert baseline.train(range(1, 21)).losses == pytest.approx(ours.train(range(1, 21)).losses, rel=1e-3)
