"""This module trains many runs from one command, as many at a time as the cluster has room for."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, replace
from fractions import Fraction
from typing import Any, Self

from distlm.config.compose import Settings, without_credentials
from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.errors import DistlmError, Interrupted, UserError
from distlm.parallel.layout import Hardware, Layout
from distlm.runtime.cluster import Cluster
from distlm.store.folder import MANIFEST, Folder, redact
from distlm.store.manifests import FORMATS
from distlm.store.results import not_replaced
from distlm.store.run_folder import MIRRORS, read_status
from distlm.tables import dotted
from distlm.tracking.mirror import PARENT_TAG, publish_group, tracking_uri
from distlm.training.identity import fixed_settings
from distlm.training.request import Request, fill_in, hardware_for
from distlm.training.run import TrainingRun

KIND = "sweep"

_LONGEST_NAME = 80

log = logging.getLogger(__name__)


class Sweep:
    """Holds a run for each combination of settings, or point. The constructor only checks them."""

    def __init__(self, points: Sequence[tuple[list[str], Request]]) -> None:
        configs = [request.config for _, request in points]
        self._first = first = configs[0]
        self.tracking = first.tracking
        if first.run is None or not first.data_paths:
            raise UserError("give prepared data and a folder for the runs: distlm train -m DATA --run FOLDER")
        for key in ("run", "ray", "device", "tracking"):
            if any(getattr(each, key) != getattr(first, key) for each in configs):
                raise UserError(f"{key} must be the same for every point of a sweep")
        if any(each.parallel.is_elastic for each in configs):
            raise UserError(
                "a sweep shares out the cluster itself; drop parallel.min_workers and max_workers"
            )
        self.folder = Folder.for_output(first.run, "--run")
        if self.folder.exists(MIRRORS) and not self.folder.exists(MANIFEST):
            raise not_replaced(self.folder / MIRRORS, "--run")
        empty: dict[str, Any] = {"kind": KIND, "format": FORMATS[KIND], "varied": [], "points": {}}
        self._manifest: dict[str, Any] = self.folder.manifest(KIND) if self.folder.exists(MANIFEST) else empty

        settings = list(map(_settings, configs))
        varied = [key for key in settings[0] if any(each[key] != settings[0][key] for each in settings)]
        self._manifest["varied"] = sorted({*self._manifest["varied"], *varied})
        self.trainings: dict[str, TrainingRun] = {}
        for (choices, request), own in zip(points, settings, strict=True):
            name = self._name(choices, own, [*fixed_settings(first), "data", *self._manifest["varied"]])
            self._manifest["points"][name] = own | {"recipe": request.recipe}
            try:
                placed = replace(request.config, run=(self.folder / name).location)
                self.trainings[name] = TrainingRun(replace(request, config=placed))
            except UserError as error:
                raise UserError(f"at {' '.join(choices) or name}: {error}") from error

    @classmethod
    def of(cls, points: Sequence[tuple[list[str], Settings[TrainConfig]]]) -> Self:
        """Fill in each point's settings. `recipe=auto` keeps to the share of the cores that it first had."""
        shares: list[Hardware] = []

        def share(config: TrainConfig) -> Hardware:
            if not shares:
                shares.append(_first_share(config, len(points)))
            return shares[0]

        sweep = cls([(choices, fill_in(settings, share)) for choices, settings in points])
        if shares:
            sweep._manifest["share"] = [shares[0].nodes, shares[0].cores]
        return sweep

    def execute(self) -> dict[str, str]:
        """Train the points that have not finished. Return the cause of each failure, by name."""
        waiting = {name: each for name, each in self.trainings.items() if not each.finished}
        log.info("points to train: %d of %d", len(waiting), len(self.trainings))
        if not waiting:
            return {}
        with Cluster(self._first) as cluster:
            cluster.await_nodes()
            layouts = _layouts(waiting, cluster)
            self.folder.put_json(MANIFEST, self._manifest)
            self._nest_in_mlflow(waiting)
            state, failures = "failed", {}
            try:
                cluster.start_ray(list(layouts.values()))
                failures = _run_all(waiting, layouts, cluster)
                if cluster.stop():
                    state = "paused"
                elif not failures:
                    states = {read_status(each.run)["state"] for each in waiting.values()}
                    state = "finished" if states == {"finished"} else "paused"
            finally:
                publish_group(self.folder, self._first.tracking, state, {})
            if cluster.stop():
                raise Interrupted("the running points are saved; run the same command again to go on")
        return failures

    def _name(self, choices: list[str], settings: dict[str, Any], keys: list[str]) -> str:
        """Name a point's folder: one whose settings agree on `keys`, or else a new one, after `choices`."""
        known = self._manifest["points"]
        for name, stored in known.items():
            if all(stored[key] == settings[key] for key in keys if key in stored):
                return str(name)
        stem = re.sub(r"[^\w.,=-]+", "_", redact(",".join(choices)))[:_LONGEST_NAME].lstrip("._-") or "point"
        names = (stem if number == 1 else f"{stem},{number}" for number in itertools.count(1))
        return next(name for name in names if name not in known and not self.folder.exists(name))

    def _nest_in_mlflow(self, trainings: dict[str, TrainingRun]) -> None:
        tracking = self._first.tracking
        parent = publish_group(self.folder, tracking, "running", {})
        tags = tracking.tags | ({PARENT_TAG: parent} if parent else {})
        nested = replace(tracking, uri=tracking_uri(self.folder, tracking), run_name=None, tags=tags)
        for training in trainings.values():
            training.config = replace(training.config, tracking=nested)


def _settings(config: TrainConfig) -> dict[str, Any]:
    """Flatten the settings, with a fingerprint for the data so that moving it changes nothing."""
    data = Dataset.at(config.data_paths)
    return dotted(without_credentials(asdict(config))) | {"data": data.fingerprint}


def _first_share(config: TrainConfig, runs: int) -> Hardware:
    folder = Folder(config.run or ".")
    if folder.exists(MANIFEST) and (stored := folder.manifest(KIND).get("share")):
        return Hardware(*stored)
    whole = hardware_for(config)
    share = _share(whole, whole.nodes * whole.cores, runs)
    return Hardware(share.nodes, share.cores)


def _share(hardware: Hardware, cores: int, runs: int) -> Hardware:
    """Return the part of the hardware that each of so many runs gets, if so many of its cores are free."""
    cores, gpus = max(1, cores // runs), hardware.gpus and max(1, hardware.gpus // runs)
    return replace(
        hardware, nodes=max(1, cores // hardware.cores), cores=min(cores, hardware.cores), gpus=gpus
    )


def _layouts(trainings: dict[str, TrainingRun], cluster: Cluster) -> dict[str, Layout]:
    """Give each run an equal share of the cores, because separate runs lose no time to communication."""
    share = _share(cluster.hardware, cluster.cores, len(trainings))
    layouts = {name: each.layout(share) for name, each in trainings.items()}
    for layout in set(layouts.values()):
        cluster.check(layout)
    return layouts


def _run_all(waiting: dict[str, TrainingRun], layouts: dict[str, Layout], cluster: Cluster) -> dict[str, str]:
    def run(name: str) -> None:
        threading.current_thread().name = name  # the log labels messages with this
        waiting[name].execute(cluster, layouts[name], time.monotonic())

    def fits(names: list[str]) -> bool:
        gpus = sum(layouts[name].workers for name in names if layouts[name].device == "cuda")
        taken = sum(
            Fraction(layouts[name].workers, max(cluster.hardware.slots(layouts[name].threads), 1))
            for name in names
        )
        return len(names) == 1 or (taken <= 1 and gpus <= cluster.hardware.gpus)

    queue, running, failures = list(waiting), dict[Future[None], str](), {}
    with ThreadPoolExecutor(len(queue)) as threads:
        while running or (queue and not cluster.stop()):
            for name in list(queue):
                if not cluster.stop() and fits([*running.values(), name]):
                    running[threads.submit(run, name)] = name
                    queue.remove(name)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                name, error = running.pop(future), future.exception()
                if error and not isinstance(error, Interrupted):
                    failures[name] = redact(str(error) if isinstance(error, DistlmError) else repr(error))
                    log.warning("%s failed: %s", name, failures[name])
    return failures
