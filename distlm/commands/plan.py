"""`distlm plan` predicts a run's speed and memory under each layout."""

from typing import NamedTuple

from distlm.config.schema import PlanConfig
from distlm.corpus.dataset import Dataset
from distlm.machine import local_cores, total_bytes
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


def plan(config: PlanConfig) -> Plan:
    data, cluster = Dataset.at(config.data_paths), config.cluster
    check_layout(config, data.vocab_size)
    counts = data.counts()
    memory = cluster.memory_gib * 2**30 if cluster.memory_gib else total_bytes()
    hardware = Hardware(cluster.nodes, cluster.cores or local_cores(), cluster.link_gbps, memory)
    rows, best = Planner(config, counts, hardware, calibrate(config, counts)).plan()
    return Plan(rows, best, data, hardware)
