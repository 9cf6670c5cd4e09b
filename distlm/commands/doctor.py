"""`distlm doctor` runs the checks that precede training, on the layout's workers and on every other node."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.errors import ClusterError, WorkerLost
from distlm.parallel.layout import Layout
from distlm.planning.layouts import LayoutChooser, check_layout, least_layout
from distlm.runtime.checks import Checks, Requirements
from distlm.runtime.cluster import Cluster
from distlm.store.folder import Folder
from distlm.store.model_folder import committed_checkpoints
from distlm.training.warm_start import find_warm_start

if TYPE_CHECKING:
    from distlm.runtime.placement import Slot

Finding = tuple[str, str, list[str]]
"""A finding names what was checked and where, and lists the faults."""


def doctor(config: TrainConfig) -> Iterator[Finding]:
    """Yield each finding as it is made, because a check on a broken cluster may take long."""
    data = Dataset.at(config.data_paths) if config.data_paths else None
    run = Folder.for_output(config.run, "--run") if config.run else None
    with Cluster(config) as cluster, ExitStack() as stack:
        parallel, needs = config.parallel, Requirements(data, run, config.softmax.precision)
        layout = least_layout(config)
        if data:
            check_layout(config, data.vocab_size)
            if not (run and committed_checkpoints(run)):
                find_warm_start(config, data)
            chooser = LayoutChooser(config, data.counts())
            layout = chooser.default_layout(cluster.hardware, cluster.gpus)
        cluster.check(layout)
        cluster.start_ray([layout])
        from distlm.runtime.placement import on_node, working_nodes  # Importing Ray is slow.

        if run and not run.exists():
            stack.callback(_remove_if_empty, run)
        covered = set[str]()
        try:
            with cluster.placer.slots(layout, parallel.strategy) as slots:
                covered = {slot.node_id for slot in slots}
                yield "resources", str(layout), []
                sized = replace(needs, worker_bytes=chooser.worker_bytes(layout) if data else 0)
                yield from _findings(cluster, layout, slots, sized)
        except ClusterError as error:
            yield "resources", str(layout), [str(error)]
        nodes = [node["NodeID"] for node in working_nodes()]
        if set(nodes) - covered:
            yield from _findings(cluster, Layout(len(nodes)), list(map(on_node, nodes)), needs)


def _findings(
    cluster: Cluster, layout: Layout, slots: list["Slot"], needs: Requirements
) -> Iterator[Finding]:
    nodes = len({slot.node_id for slot in slots})
    where = f"{layout.workers} worker{'s' * (layout.workers > 1)} on {nodes} node{'s' * (nodes > 1)}"
    try:
        with cluster.actors(layout, slots) as group:
            for name, faults in Checks(group, needs):
                yield name, where, [each.text for each in faults]
    except (ClusterError, WorkerLost) as error:
        yield "workers", where, [str(error)]


def _remove_if_empty(folder: Folder) -> None:
    if not folder.names():
        folder.delete("")
