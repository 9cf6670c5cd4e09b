"""This module turns Hydra overrides and the user's own YAML into checked, typed settings."""

import difflib
import itertools
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast
from unittest.mock import patch

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.version import VersionBase
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from distlm.config import schema as schemas
from distlm.config.schema import with_values
from distlm.config.unused import Reasons, warn_of_unused
from distlm.config.values import check
from distlm.errors import UserError
from distlm.forks import shared_state
from distlm.store.folder import redact
from distlm.store.validation import UnknownKey, validated
from distlm.tables import dotted

Config = TypeVar("Config")

AUTO = "auto"
AUTOMATIC = AUTO, "large", "fast"
"""These recipes choose the settings that they and the user leave out."""

_MAX_POINTS = 1000

_GROUPS = {"tokenizer", "model", "softmax", "optimizer", "parallel", "recipe"}
_HYDRAS_OWN_CONFIGS = "hydra", "_dummy_empty_config_.yaml"
_HYDRA_ALTERNATIVES = {
    "hydra.searchpath": "use --config-dir",
    "hydra.run": "name the output folder with --run or --out",
    "hydra.sweep.": "name the output folder with --run",
    "hydra.mode": "sweep with -m",
    "hydra.sweeper": "sweep with -m and lists of values",
    "hydra/launcher": "choose a cluster with ray.address",
}


class Given(NamedTuple):
    keys: frozenset[str]
    """An override, a preset or a file of the user's has set each of these."""
    recipe: str | None
    has_model: bool
    """Whether a `model=` preset has been chosen."""

    @property
    def recipe_or_default(self) -> str | None:
        return self.recipe or (None if self.has_model else AUTO)


@dataclass
class Settings(Generic[Config]):
    """Holds what the user gave for one command's settings, until it is loaded or expanded into a sweep."""

    schema: type[Config]
    overrides: Sequence[str] = ()
    config_dir: str | None = None
    config_name: str | None = None
    literals: Mapping[str, str | list[str] | None] = field(default_factory=dict)
    """These keys came as plain arguments, and are not parsed or interpolated. A list of one is unwrapped."""
    implied: Sequence[str] = ()
    """The command has added these overrides itself."""

    def load(self, unused: Reasons | None = None) -> Config:
        """Return the checked settings, for a command that fills in none of them itself."""
        config = self.unchecked()
        check(config)
        warn_of_unused(config, self.typed, unused)
        return config

    @property
    def typed(self) -> frozenset[str]:
        """Return the keys that the user has written out, as opposed to those that a preset has set."""
        own = dotted(self._primary()) if self.config_name else ()
        typed = [override for override in self.overrides if override not in self.implied]
        return frozenset([*own, *(override.lstrip("+").partition("=")[0] for override in typed)])

    def unchecked(self) -> Config:
        """Return settings that are each within their limits, but that may not go together."""
        with self._composing():
            composed = cast(dict[str, Any], OmegaConf.to_container(self._compose(), resolve=True))
            return cast(Config, validated(_without_missing(composed), self.schema))

    def given(self) -> Given:
        """Find what the user has set, by composing on top of a schema in which every value is missing."""
        with self._composing():
            blank = _all_missing(asdict(cast(Any, self.schema())))
            composed = cast(dict[str, Any], OmegaConf.to_container(self._run_hydra(blank)))
        choices = composed.pop("hydra")["runtime"]["choices"]
        if choices.get("model") == "default":  # This preset stands for the schema's values.
            composed["model"] = dict.fromkeys(composed["model"])
        keys = frozenset(dotted(_without_missing(composed)))
        return Given(keys, choices.get("recipe"), bool(choices.get("model")))

    def sweep(self) -> list[tuple[list[str], Self]]:
        """Return the choices and the settings of every combination of the overrides with several values."""
        last = {text.partition("=")[0]: at for at, text in enumerate(self.overrides)}
        texts = [self.overrides[at] for at in sorted(last.values())]  # A later value replaces an earlier one.
        parsed = [_parse(text) for text in texts]
        swept = [each.is_sweep_override() for each in parsed]
        axes = [
            _choices(each) if many else [text] for each, many, text in zip(parsed, swept, texts, strict=True)
        ]
        if math.prod(map(len, axes)) > _MAX_POINTS:
            raise UserError(f"the sweep has more than {_MAX_POINTS:,} points; split it up")
        return [
            (list(itertools.compress(overrides, swept)), replace(self, overrides=overrides))
            for overrides in itertools.product(*axes)
        ]

    def as_yaml(self, resolve: bool) -> str:
        config = self.unchecked()
        is_auto = isinstance(config, schemas.TrainConfig) and self.given().recipe_or_default in AUTOMATIC
        if is_auto:
            check_before_recipe(config)
        else:
            check(config)
        with self._composing():
            return to_yaml(cast(dict[str, Any], OmegaConf.to_container(self._compose(), resolve=resolve)))

    @property
    def _command(self) -> str:
        """Name the primary config. Every command that takes the settings of `train` has that one's."""
        is_training = issubclass(self.schema, schemas.TrainConfig)
        return "train" if is_training else self.schema.__name__.removesuffix("Config").lower()

    def _compose(self) -> DictConfig:
        config = self._run_hydra()
        for key, value in self.literals.items():
            if value:
                given = value[0] if isinstance(value, list) and len(value) == 1 else value
                config[key] = _map_strings(partial(re.sub, r"(\\*)\$\{", r"\1\1\\${"), given)
        return config

    def _run_hydra(self, blank: dict[str, Any] | None = None) -> DictConfig:
        """Compose on top of the schema. With `blank`, use that instead, and add Hydra's own section."""
        for override in self.overrides:
            if (parsed := _parse(override)).is_sweep_override():
                cure = "sweep with train -m (without --cfg), make a list with [a,b], or quote text as 'a,b'"
                raise UserError(f"{parsed.key_or_group} has several values; {cure}")
        # Tags have no fixed keys, so setting one needs no "+".
        overrides = [re.sub(r"^tracking\.tags\b", r"++\g<0>", override) for override in self.overrides]
        store = ConfigStore.instance()
        store.store(f"{self._command}_schema", blank or self.schema)
        store.store("_distlm_primary", self._primary())
        return hydra.compose("_distlm_primary", overrides, return_hydra_config=bool(blank))

    def _primary(self) -> dict[str, Any]:
        """Put the user's primary config, if any, on top of the command's, even if its defaults omit that."""
        base = self._command
        folder = _config_folder(self.config_dir or ".")
        if not folder.is_dir():
            raise UserError(f"--config-dir {self.config_dir} is not a folder")
        primary = _read_primary(folder, self.config_name, base) if self.config_name else {}
        own = [_as_override(entry) for entry in primary.get("defaults") or [] if entry != base]
        if "_self_" not in own:
            own.append("_self_")
        own.sort(key=lambda entry: isinstance(entry, dict) and next(iter(entry)).startswith("override "))
        searched = [f"file://{folder}"] if self.config_dir or self.config_name else []
        return {**primary, "defaults": [base, *own], "hydra": {"searchpath": searched}}

    @contextmanager
    def _composing(self) -> Iterator[None]:
        """Give the block a Hydra to compose and resolve with, and turn its errors into the user's."""
        try:
            with private_hydra(_GROUPS):
                yield
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, UnknownKey) as error:
            raise UserError(self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, MissingConfigException) and error.options:
            group, _, choice = (error.missing_cfg_file or "").rpartition("/")
            return f"there is no {group}={choice}; choose from {', '.join(error.options)}"
        if "HydraConfig was not set" in str(error):
            return "${hydra:...} is not supported; the working folder does not change, so use relative paths"
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else error
        key = getattr(cause, "full_key", None)
        if not key and (quoted := re.match(r"Could not override '(.+?)'", str(error))):
            key = quoted[1]
        typed = [override.lstrip("+~").partition("=")[0] for override in self.overrides]
        if isinstance(cause, ConfigKeyError | ConfigAttributeError | UnknownKey):
            # These name only the part of the key that is wrong.
            key = next((whole for whole in typed if f".{key}." in f".{whole}."), key)
        defaults = asdict(cast(Any, self.schema()))
        known, key = [*dotted(defaults), *defaults], key and key.partition("[")[0]
        if "is not a ListConfig" in str(cause):
            return f"{key} is a list; write its values in brackets, as in '{key}=[a,b]'"
        if key and key not in known and not key.startswith("tracking.tags"):
            close = [each for each in known if each.endswith(f".{key}")]
            close = close or difflib.get_close_matches(key, known, n=1)
            cure = f"did you mean {close[0]}?" if close else "--cfg job lists the settings"
            return f"unknown setting {key}; {cure}"
        reason = re.split(r"\n\s*(?:full_key|Config search path)", str(cause))[0]
        return f"bad setting{f' {key}' if key else ''}: {' '.join(reason.split())}"


@contextmanager
def private_hydra(groups: Collection[str]) -> Iterator[None]:
    """Initialise Hydra afresh on distlm's configs, and afterwards put back whatever was there before.

    Hydra keeps its state in globals, which a program that calls distlm may be using for its own settings.
    That program's presets stay visible if they are in one of `groups`.
    """
    with shared_state, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        Plugins.instance()  # Plugins register their configs only once, so those must reach the real store.
        store, replaced = ConfigStore.instance(), (GlobalHydra, JobRuntime, VersionBase)
        configs = {name: each for name, each in store.repo.items() if name in (*_HYDRAS_OWN_CONFIGS, *groups)}
        singletons = {kind: each for kind, each in Singleton._instances.items() if kind not in replaced}
        with (
            patch.object(store, "repo", configs),
            patch.object(Singleton, "_instances", singletons),
            patch.object(BaseContainer, "_resolvers", dict(BaseContainer._resolvers)),
            hydra.initialize_config_module("distlm.conf", version_base="1.3"),
        ):
            yield


def check_before_recipe(config: Any) -> None:
    """Check all but how the model's settings fit together, as the recipe has yet to choose the rest."""
    check(config, combinations=False)
    check(with_values(config, {"model": schemas.ModelConfig()}))


def to_yaml(settings: dict[str, Any]) -> str:
    """Dump settings without their credentials, so that they can be shown or stored."""
    return yaml.safe_dump(without_credentials(settings), sort_keys=False, allow_unicode=True)


def without_credentials(value: Any) -> Any:
    return _map_strings(redact, value)


def _all_missing(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: _all_missing(each) if isinstance(each, dict) else MISSING for key, each in settings.items()}


def _without_missing(settings: dict[str, Any]) -> dict[str, Any]:
    present = {key: value for key, value in settings.items() if value != MISSING}
    return {
        key: _without_missing(value) if isinstance(value, dict) else value for key, value in present.items()
    }


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def _parse(text: str) -> Override:
    key = text.lstrip("+~").partition("=")[0]
    if re.match(r"hydra($|[./])", key):
        cure = next((cure for start, cure in _HYDRA_ALTERNATIVES.items() if key.startswith(start)), None)
        raise UserError(f"{key} is not supported; {cure or 'use the settings that --cfg job lists'}")
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        raise UserError(f"""cannot parse the value of {key}; quote it, as in "{key}='a value'\"""") from error


def _choices(override: Override) -> list[str]:
    """Expand an override with several values into one override for each."""
    key = override.get_key_element()
    if not (override.is_choice_sweep() or override.is_range_sweep()) or isinstance(override.value(), Glob):
        raise UserError(f"cannot sweep {key} that way; list its values with commas, or use range()")
    values = list(itertools.islice(override.sweep_string_iterator(), _MAX_POINTS + 1))
    if not values:
        raise UserError(f"the sweep of {key} has no values")
    return [f"{key}={value}" for value in values]


def _config_folder(location: str) -> Path:
    """Resolve a path, or a `pkg://` package as Hydra does, which is how a Ray job gets its configs."""
    if location.startswith("pkg://"):
        with suppress(ImportError, ValueError, TypeError):
            return Path(str(resources.files(location.removeprefix("pkg://"))))
    return Path(location).expanduser().resolve()


def _read_primary(folder: Path, name: str, base: str) -> dict[str, Any]:
    path = folder / (name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")
    if not path.is_file():
        if name == base:
            return {}
        raise UserError(f"--config-name {name}: {path} does not exist; --config-dir says where to look")
    with path.open("rb") as file:
        primary = OmegaConf.to_container(OmegaConf.load(file))
    if not isinstance(primary, dict):
        raise UserError(f"{path} must hold `key: value` settings")
    for group in _GROUPS:
        if isinstance(choice := primary.get(group), str):
            raise UserError(
                f"{path}: choose a {group} in the defaults list, as `- override {group}: {choice}`"
            )
    if "hydra" in primary:
        raise UserError(f"{path}: the hydra section is not supported; use --config-dir, --run or --out")
    return cast(dict[str, Any], primary)


def _as_override(entry: Any) -> Any:
    """Mark a defaults-list entry for a built-in group as an override, because Hydra refuses two choices."""
    if isinstance(entry, dict):
        return {f"override {key}" if key in _GROUPS else key: choice for key, choice in entry.items()}
    return entry
