"""A request is the user's settings for a run, with those that they left out filled in.

A run that exists supplies its own. A new one inherits those of `train.init_from`, and `recipe=auto` chooses
the rest, unless another recipe or a `model=` preset is given.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from distlm.config.compose import AUTOMATIC, Given, Settings, check_before_recipe
from distlm.config.schema import BenchConfig, TrainConfig, as_typed, with_values
from distlm.config.unused import warn_of_unused
from distlm.config.values import check
from distlm.data.dataset import Dataset
from distlm.data.synthetic import VOCAB_SIZE, expected_counts
from distlm.errors import ClusterError, UserError, WorkerLost
from distlm.model.stored import StoredNetwork
from distlm.parallel.layout import Hardware, Layout
from distlm.planning import planner
from distlm.planning.costs import Speeds
from distlm.planning.layouts import least_layout
from distlm.planning.recipe import Choice, Slowness, choose, explained
from distlm.runtime.checks import Requirements
from distlm.runtime.cluster import Cluster
from distlm.runtime.local_group import set_up_torch
from distlm.store import run_folder
from distlm.store.folder import Folder
from distlm.tables import dotted
from distlm.tracking.mirror import PARENT_TAG
from distlm.training.identity import (
    FREE_TO_CHANGE,
    LENGTHS,
    RATE,
    asked_settings,
    fixed_settings,
    has_saved,
    stored_config,
)
from distlm.training.warm_start import inheritable, require_shape, shape_needed, shape_of

Config = TypeVar("Config", bound=TrainConfig)

_PLACE = ("device", "parallel.", "ray.")
_OF_ONE_CALL = (*_PLACE, "data", "run", "train.max_steps", "train.max_time")

log = logging.getLogger(__name__)


@dataclass
class Request(Generic[Config]):
    config: Config
    recipe: str | None = None
    choices: list[Choice] = field(default_factory=list)
    """These are what `recipe=auto` chose, now or when the run began."""
    typed: frozenset[str] = frozenset()


def hardware_for(config: TrainConfig) -> Hardware:
    """Look at the machine or the cluster that a run would use, once an autoscaler has made room for it."""
    with Cluster(config) as cluster:
        cluster.await_nodes()
        found, least = cluster.hardware, least_layout(config)
        # A budget's network must not be too wide for the fewest workers that the run may have.
        asked = least.threads * (
            least.workers if config.train.budget else config.parallel.max_workers or least.workers
        )
        return found if cluster.is_local else replace(found, nodes=max(found.nodes, -(-asked // found.cores)))


def slowness_of_workers(config: TrainConfig, counts: np.ndarray, layout: Layout) -> float:
    """Time one worker of a layout, in the place where the run would have it."""
    with Cluster(config) as cluster, suppress(ClusterError, WorkerLost):
        cluster.check(alone := Layout(threads=layout.threads, device=layout.device))
        with cluster.group(alone, "packed", Requirements()) as group:
            if alone.device == "cuda":  # cuBLAS keeps the settings that its first product finds.
                group.build(lambda _: set_up_torch(alone))
            return group.build(lambda _: alone).call(partial(planner.slowness, config, counts))[0]
    return 1.0  # The run itself recovers from such a fault, or explains it.


def fill_in(
    settings: Settings[Config],
    hardware: Callable[[Config], Hardware] = hardware_for,
    slowness: Slowness | Speeds | None = None,
    counts: np.ndarray | None = None,
) -> Request[Config]:
    """`counts` describe another corpus than the data's, for a plan."""
    config, given = settings.unchecked(), settings.given()
    check(config, combinations=False)
    run = Folder(config.run) if config.run else None
    kind = run.kind() if run and run.is_folder() else None
    if run and kind == run_folder.KIND and has_saved(run):
        request = _resumed(settings, config, given, run)
    else:
        recipe, known = given.recipe_or_default, dict[str, Any]()
        if run and kind == run_folder.KIND:
            recipe, known = _restarted(config, given, run)
        elif run and kind == "sweep" and not given.recipe and (shared := _shared_by_points(run)):
            recipe, known = None, {key: value for key, value in shared.items() if key not in given.keys}
        known |= _inherited(with_values(config, known), given, known)
        request = Request(config := with_values(config, known), recipe)
        if recipe in AUTOMATIC and (config.data_paths or counts is not None):
            check_before_recipe(config)
            has_trees, repeats = False, 1.0
            if config.data_paths:
                data = Dataset.at(config.data_paths).weighted(config.train.weights)
                has_trees, repeats = data.has_trees, data.repeats.max()
                counts = data.counts() if counts is None else counts
            assert counts is not None
            request.choices = choose(
                config, given.keys | known.keys(), counts, hardware(config), has_trees, slowness, repeats
            )
            request.config = with_values(config, {key: value for key, value, _ in request.choices})
    check(request.config)
    request.typed = settings.typed
    return request


def fill_in_bench(settings: Settings[BenchConfig]) -> BenchConfig:
    """A benchmark takes `recipe=auto` only when asked, and then times its choice for the first corpus."""
    if (given := settings.given()).recipe not in AUTOMATIC:
        return settings.load()
    check_before_recipe(config := settings.unchecked())
    data = Dataset.at(config.data_paths[:1]) if config.data_paths else None
    counts = data.counts() if data else expected_counts([*config.bench.vocab_sizes, VOCAB_SIZE][0])
    choices = choose(config, given.keys, counts, hardware_for(config), bool(data and data.has_trees))
    if "bench.baselines" not in given.keys:
        choices.append(Choice("bench.baselines", [], "plain PyTorch has only the paper's model"))
    log.info("%s", explained(choices))
    check(config := with_values(config, {key: value for key, value, _ in choices}))
    warn_of_unused(config, settings.typed)
    return config


def _resumed(settings: Settings[Config], config: Config, given: Given, run: Folder) -> Request[Config]:
    manifest = run.manifest(run_folder.KIND)
    if given.recipe in AUTOMATIC and given.recipe != manifest["recipe"]:
        raise UserError(
            f"{run} began without recipe={given.recipe}; leave it out to resume, or use a new --run"
        )
    if given.recipe and given.recipe == manifest["recipe"] and not settings.config_dir:
        # Releases retune their recipes, so a run keeps its own as it was when the run began.
        others = [each for each in settings.overrides if each != f"recipe={given.recipe}"]
        given = given._replace(keys=replace(settings, overrides=others).given().keys)
    choices = [Choice(**choice) for choice in manifest["choices"]]
    return Request(with_values(config, _remembered(config, given, run)), manifest["recipe"], choices)


def _restarted(config: TrainConfig, given: Given, run: Folder) -> tuple[str | None, dict[str, Any]]:
    """Return the recipe and the settings that a run keeps if it stopped before it had saved any weights.

    It keeps all that a resume would, unless the call describes another run. Its recipe chooses again.
    """
    manifest, kept = run.manifest(run_folder.KIND), _remembered(config, given, run)
    if given.recipe or not all(key.startswith((*FREE_TO_CHANGE, RATE)) for key in given.keys):
        log.info("%s has saved no weights, so it starts afresh and keeps only its data and its tracking", run)
        kept = {key: value for key, value in kept.items() if key.startswith(("data", "tracking."))}
        return given.recipe_or_default, kept
    chosen = {choice["key"] for choice in manifest["choices"]}
    return manifest["recipe"], {key: value for key, value in kept.items() if key not in chosen}


def _shared_by_points(sweep: Folder) -> dict[str, Any]:
    """Return the settings that all a sweep's points have, so that today's defaults cannot make new points."""
    points = list(sweep.manifest("sweep")["points"].values())
    if not points or any(point.get("recipe") for point in points):
        return {}
    fixed = fixed_settings(TrainConfig()).keys() & points[0].keys()
    return {key: points[0][key] for key in fixed if all(point.get(key) == points[0][key] for point in points)}


def _remembered(config: TrainConfig, given: Given, run: Folder) -> dict[str, Any]:
    """Return those of a run's stored settings that this call leaves as they are."""
    now, defaults, stored = dotted(asdict(config)), dotted(asdict(TrainConfig())), asked_settings(run)
    place = {key: value for key, value in stored.items() if key.startswith(_PLACE) and value != defaults[key]}
    if place and not any(key.startswith(_PLACE) for key in given.keys):
        words = " ".join(f"{key}={as_typed(value)}" for key, value in place.items())
        log.info("the last call had %s; give that again to train in the same place", words)

    left_out = {*given.keys, *(key for key in stored if key.startswith(_OF_ONE_CALL))}
    lengths = given.keys.intersection(LENGTHS)
    if (lengths == {"train.epochs"} and not given.recipe) or any(now[key] != stored[key] for key in lengths):
        left_out.update(LENGTHS)  # A new length replaces the old one, whichever setting gave that.
    if "***" in (stored["tracking.uri"] or ""):
        left_out.add("tracking.uri")  # Its credentials were not stored.
    if not config.tracking.enabled:
        left_out.update(("tracking.log_model", "tracking.register_as"))
    tags = {key: value for key, value in stored["tracking.tags"].items() if key != PARENT_TAG}
    kept = {key: value for key, value in stored.items() if key not in left_out}
    data = {} if config.data_paths else {"data": run.manifest(run_folder.KIND)["data"] or stored["data"]}
    return kept | data | {"tracking.tags": tags | config.tracking.tags}


def _inherited(config: TrainConfig, given: Given, known: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the model that a run starts from. Under a recipe, that is only its shape."""
    if not config.train.init_from:
        return {}
    stored = StoredNetwork.find(source := Folder(config.train.init_from))
    settings = shape_of(stored) | shape_needed(stored, config)
    if not given.recipe:
        if source.kind() == run_folder.KIND:
            settings |= inheritable(fixed_settings(stored_config(source)))
        else:
            settings |= stored.manifest["settings"]
    if "optimizer.name" in given.keys and config.optimizer.name != settings.get("optimizer.name"):
        settings = {key: value for key, value in settings.items() if not key.startswith("optimizer.")}
    wanted = fixed_settings(config).keys() - given.keys - known.keys()
    inherited = {key: value for key, value in settings.items() if key in wanted}
    require_shape(stored, with_values(config, inherited))
    return inherited
