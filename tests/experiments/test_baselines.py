import pytest

from distlm.corpus.dataset import Dataset
from distlm.experiments.baselines import BASELINES
from distlm.parallel.layout import Layout
from distlm.parallel.mesh import WorkerContext
from distlm.store.folder import Folder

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
