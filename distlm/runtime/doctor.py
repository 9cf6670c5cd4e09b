"""The checks before step 1, on the layout's workers and on every other node, without training."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from distlm.config.schema import TrainConfig
from distlm.corpus.dataset import Dataset
from distlm.errors import Unfit, WorkerLost
from distlm.model.folder import committed_checkpoints
from distlm.parallel.layout import Layout
from distlm.runtime.checks import Checks, Needs
from distlm.runtime.costs import Job
from distlm.runtime.site import Site
from distlm.runtime.sizing import check_layout, default_layout, least_layout, worker_bytes
from distlm.storage import Folder
from distlm.training.beginning import find_beginning

if TYPE_CHECKING:
    from distlm.runtime.placement import Place

Finding = tuple[str, str, list[str]]
"""What was checked, where, and the faults."""


def examine(config: TrainConfig) -> Iterator[Finding]:
    data = Dataset.at(config.data_paths) if config.data_paths else None
    run = Folder.for_output(config.run, "--run") if config.run else None
    with Site(config) as site, ExitStack() as stack:
        parallel, needs = config.parallel, Needs(data, run)
        layout = least_layout(config)
        if data:
            check_layout(config, data.vocab_size)
            if not (run and committed_checkpoints(run)):
                find_beginning(config, data)
            job = Job(config, data.counts())
            layout = default_layout(job, site.hardware, site.gpus)
        site.check(layout)
        site.start_ray([layout])
        from distlm.runtime.placement import on_node, working_nodes  # Ray must be imported after its guards

        if run and not run.exists():
            stack.callback(_remove_if_empty, run)
        covered = set[str]()
        try:
            with site.placer.places(layout, parallel.seating) as places:
                covered = {place.node_id for place in places}
                yield "resources", str(layout), []
                sized = replace(needs, worker_bytes=worker_bytes(job, layout) if data else 0)
                yield from _findings(site, layout, places, sized)
        except Unfit as error:
            yield "resources", str(layout), [str(error)]
        nodes = [node["NodeID"] for node in working_nodes()]
        if set(nodes) - covered:
            yield from _findings(site, Layout(len(nodes)), list(map(on_node, nodes)), needs)


def _findings(site: Site, layout: Layout, places: list["Place"], needs: Needs) -> Iterator[Finding]:
    nodes = len({place.node_id for place in places})
    where = f"{layout.workers} worker{'s' * (layout.workers > 1)} on {nodes} node{'s' * (nodes > 1)}"
    try:
        with site.actors(layout, places) as crew:
            for name, faults in Checks(crew, needs):
                yield name, where, [each.text for each in faults]
    except (Unfit, WorkerLost) as error:
        yield "workers", where, [str(error)]


def _remove_if_empty(folder: Folder) -> None:
    if not folder.names():
        folder.delete("")
