"""A request is the user's settings for a run, with those that they left out filled in.

A run that exists supplies its own. A new one takes its shape from `train.init_from`, and the rest from
`recipe=auto` if that was asked for.
"""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, TypeVar

from distlm.config.compose import AUTO, Settings
from distlm.config.limits import check
from distlm.config.schema import TrainConfig, as_typed, dotted, with_values
from distlm.corpus.dataset import Dataset
from distlm.errors import DamagedError, UserError
from distlm.network.stored import StoredNetwork
from distlm.parallel.layout import Hardware
from distlm.planning.recipe import Choice, choose
from distlm.runs import run_folder
from distlm.runs.mirror import PARENT_TAG
from distlm.runtime.cluster import Cluster
from distlm.store.folder import MANIFEST, Folder
from distlm.training.identity import LENGTHS, asked_settings, has_saved
from distlm.training.warm_start import shape_needed, shape_of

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


def hardware_for(config: TrainConfig) -> Hardware:
    """Look at the machine or the cluster that a run would use."""
    with Cluster(config) as cluster:
        cluster.await_nodes()
        return cluster.hardware


def fill_in(
    settings: Settings[Config], hardware: Callable[[Config], Hardware] = hardware_for
) -> Request[Config]:
    config, (given, recipe) = settings.unchecked(), settings.given()
    check(config, combinations=False)
    if config.run and _goes_on(run := Folder(config.run), given):
        manifest, config = run.manifest(run_folder.KIND), _resumed(config, given, run, recipe)
        if recipe == AUTO != manifest.get("recipe"):
            raise UserError(f"{run} began without recipe={AUTO}; leave it out to resume, or use a new --run")
        request = Request(
            config, manifest.get("recipe"), [Choice(**each) for each in manifest.get("choices", ())]
        )
    else:
        inherited = _inherited(config, given)
        request = Request(with_values(config, inherited), recipe)
        if recipe == AUTO and config.data_paths:
            data = Dataset.at(config.data_paths)
            request.choices = choose(
                request.config, given | inherited.keys(), data.counts(), hardware(config), data.has_trees
            )
            request.config = with_values(request.config, {each.key: each.value for each in request.choices})
    check(request.config)
    return request


def _goes_on(run: Folder, given: frozenset[str]) -> bool:
    """Say whether to use a run's settings. One that saved nothing starts afresh if any are given."""
    if not run.is_file(MANIFEST) or run.kind() != run_folder.KIND:
        return False
    is_bare = all(key.startswith(_OF_ONE_CALL) for key in given)
    return has_saved(run) or (is_bare and run.is_file(run_folder.CONFIG) and not run_folder.has_failed(run))


def _resumed(config: Config, given: frozenset[str], run: Folder, recipe: str | None) -> Config:
    now, defaults = dotted(asdict(config)), dotted(asdict(TrainConfig()))
    try:
        stored = asked_settings(run)
    except DamagedError:  # The manifest holds every setting that decides the result, but for the length.
        stored = defaults | run.manifest(run_folder.KIND)["settings"] | {"tracking.tags": {}}
    place = {
        key: value for key, value in stored.items() if key.startswith(_PLACE) and value != defaults.get(key)
    }
    if place and not any(key.startswith(_PLACE) for key in given):
        words = " ".join(f"{key}={as_typed(value)}" for key, value in place.items())
        log.info("the last call had %s; give that again to train in the same place", words)

    left_out = {*given, *(key for key in stored if key not in defaults or key.startswith(_OF_ONE_CALL))}
    only_epochs = given.intersection(LENGTHS) == {"train.epochs"} and not recipe
    if only_epochs or any(now[key] != stored[key] for key in given.intersection(LENGTHS)):
        left_out.update(LENGTHS)  # A new length replaces the old one, whichever setting gave that.
    if "***" in (stored["tracking.uri"] or ""):
        left_out.add("tracking.uri")  # Its credentials were not stored.
    if not config.tracking.enabled:
        left_out.update(("tracking.log_model", "tracking.register_as"))
    tags = {key: value for key, value in stored["tracking.tags"].items() if key != PARENT_TAG}
    kept = {key: value for key, value in stored.items() if key not in left_out}
    data = {} if config.data_paths else {"data": run.manifest(run_folder.KIND).get("data") or stored["data"]}
    return with_values(config, kept | data | {"tracking.tags": tags | config.tracking.tags})


def _inherited(config: TrainConfig, given: frozenset[str]) -> dict[str, Any]:
    """Return the shape of the model that a run starts from, less what the user has set."""
    if not config.train.init_from:
        return {}
    stored = StoredNetwork.find(Folder(config.train.init_from))
    shape = shape_of(stored) | shape_needed(stored, config)
    return {key: value for key, value in shape.items() if key not in given}
