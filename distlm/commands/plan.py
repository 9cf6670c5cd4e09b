"""`distlm plan` predicts a run's speed and memory under each layout."""

from typing import NamedTuple

import psutil

from distlm.config.schema import PlanConfig
from distlm.corpus.dataset import Dataset
from distlm.machine import local_cores
from distlm.parallel.layout import Hardware
from distlm.planning.calibration import calibrate
from distlm.planning.layouts import check_layout
from distlm.planning.planner import Planner
from distlm.tables import Row


class Plan(NamedTuple):
    predictions: list[Row]
    recommended: Row
    data: Dataset
    hardware: Hardware
    node_bytes: float


def plan(config: PlanConfig) -> Plan:
    data, cluster = Dataset.at(config.data_paths), config.cluster
    check_layout(config, data.vocab_size)
    counts = data.counts()
    hardware = Hardware(cluster.nodes, cluster.cores or local_cores(), cluster.link_gbps)
    memory = cluster.memory_gib * 2**30 if cluster.memory_gib else psutil.virtual_memory().total
    rows, best = Planner(config, counts, hardware, memory, calibrate(config, counts)).plan()
    return Plan(rows, best, data, hardware, memory)
