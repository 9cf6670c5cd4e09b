"""The commands that address a cluster: `doctor` and `submit`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from distlm.cli.arguments import CommandLine, flag, option, takes_settings
from distlm.config.schema import TrainConfig
from distlm.config.unused import warn_of_unused
from distlm.errors import ClusterError, UserError, WorkerLost
from distlm.parallel.layout import Layout
from distlm.tables import printable

if TYPE_CHECKING:
    from distlm.runtime.checks import Requirements
    from distlm.runtime.cluster import Cluster
    from distlm.runtime.placement import Slot
    from distlm.store.folder import Folder

Finding = tuple[str, str, list[str]]
"""A finding names what was checked and where, and lists the faults."""

log = logging.getLogger(__name__)


@takes_settings("[DATA]...", "Prepared data, and settings as for train.")
def doctor(
    line: CommandLine,
    run: str | None = option("RUN", "The folder that the run will use.", names="--run"),
) -> None:
    """Check that a cluster can take a run, without training.

    \b
    Example:
      distlm doctor /shared/data --run /shared/runs/first ray.address=auto parallel.vocab=8
    """
    settings = line.settings(TrainConfig, data=line.paths, run=run)
    from distlm.store.folder import redact
    from distlm.training.request import fill_in

    config, found = fill_in(settings).config, []
    warn_of_unused(config, settings.typed)
    for name, where, faults in _examine(config):
        print(f"{'FAILED' if faults else 'ok':8}{name:13}{where}", flush=True)
        for fault in faults:
            print(f"{'':8}{printable(redact(fault))}", flush=True)
        found += faults
    if not config.data or not config.run:
        print("Give DATA and --run to check storage too.")
    if found:
        others = len(set(found)) - 1
        raise UserError(found[0] + (f" (and {others} more, above)" if others else ""))


def _examine(config: TrainConfig) -> Iterator[Finding]:
    """Run the checks that precede training, on the layout's workers and then on every other node.

    Each finding is yielded as it is made, because a check on a broken cluster may take long.
    """
    from distlm.data.dataset import Dataset
    from distlm.planning.layouts import LayoutChooser, check_layout, least_layout
    from distlm.runtime.checks import Requirements
    from distlm.runtime.cluster import Cluster
    from distlm.store.folder import Folder
    from distlm.store.model_folder import committed_checkpoints
    from distlm.training.warm_start import find_warm_start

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
            layout = chooser.default_layout(cluster.hardware)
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
    cluster: "Cluster", layout: Layout, slots: list["Slot"], needs: "Requirements"
) -> Iterator[Finding]:
    from distlm.runtime.checks import Checks

    nodes = len({slot.node_id for slot in slots})
    where = f"{layout.workers} worker{'s' * (layout.workers > 1)} on {nodes} node{'s' * (nodes > 1)}"
    try:
        with cluster.actors(layout, slots) as group:
            for name, faults in Checks(group, needs):
                yield name, where, [fault.text for fault in faults]
    except (ClusterError, WorkerLost) as error:
        yield "workers", where, [str(error)]


def _remove_if_empty(folder: "Folder") -> None:
    if not folder.names():
        folder.delete("")


def submit(
    context: Context,
    words: Annotated[list[str], Argument(metavar="-- COMMAND...", help="Any distlm command.")],
    address: Annotated[str, Option(metavar="URL", help="The cluster's dashboard, as in http://HEAD:8265.")],
    runtime_env: str | None = option("FILE", "A Ray runtime environment, in YAML."),
    submission_id: str | None = option("ID", "A name for the job."),
    no_wait: bool = flag("--no-wait", "Print the job's id, and leave it running."),
) -> None:
    """Run a command as a Ray job, show its log, and exit as it does.

    \b
    Example:
      distlm submit --address http://127.0.0.1:8265 -- train s3://bucket/data --run s3://bucket/runs/first
    """
    words = words[1:] if words[0] == "distlm" else words
    commands = sorted(set(context.find_root().command.commands) - {"submit"})  # type: ignore[attr-defined]
    if not words or words[0] not in commands:
        raise UserError(f"give a distlm command after --: one of {', '.join(commands)}")
    from distlm.store.folder import redact

    if secret := next((redact(word) for word in words if redact(word) != word), None):
        cure = "put them in the nodes' environment"
        raise UserError(f"{secret} holds credentials, which Ray would show and log; {cure}")
    from distlm.runtime.jobs import Jobs, read_environment

    environment = read_environment(runtime_env) if runtime_env else {}
    jobs = Jobs(address)
    name = jobs.submit(words, environment, submission_id)
    if no_wait:
        return print(name)
    log.info("submitted job %s; Ctrl-C leaves it running", name)
    raise Exit(jobs.follow(name, partial(print, end="", flush=True)))
