"""`distlm plan` predicts a run's speed and memory under each layout."""

import logging
from typing import NamedTuple

from distlm.config.compose import AUTO, Settings
from distlm.config.schema import PlanConfig
from distlm.config.unused import warn_of_unused
from distlm.data.dataset import Dataset
from distlm.machine import local_cores, total_bytes
from distlm.parallel.layout import Hardware
from distlm.planning.calibration import calibrate
from distlm.planning.layouts import check_layout
from distlm.planning.planner import Planner
from distlm.planning.recipe import explained
from distlm.tables import Row
from distlm.training.request import fill_in

log = logging.getLogger(__name__)


class Plan(NamedTuple):
    predictions: list[Row]
    recommended: Row
    data: Dataset
    hardware: Hardware
    config: PlanConfig


def plan(settings: Settings[PlanConfig]) -> Plan:
    request = fill_in(settings, _hardware)
    config, data = request.config, Dataset.at(request.config.data_paths)
    check_layout(config, data.vocab_size)
    counts, hardware = data.counts(), _hardware(config)
    rows, best = Planner(config, counts, hardware, calibrate(config, counts)).plan(request.recipe == AUTO)
    if request.choices:
        log.info("%s", explained(request.choices))
    warn_of_unused(config, request.typed)
    return Plan(rows, best, data, hardware, config)


def _hardware(config: PlanConfig) -> Hardware:
    cluster = config.cluster
    memory = cluster.memory_gib * 2**30 if cluster.memory_gib else total_bytes()
    return Hardware(cluster.nodes, cluster.cores or local_cores(), cluster.link_gbps, memory)
