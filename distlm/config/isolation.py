"""Hydra keeps its state in globals, which a program that calls distlm may be using for its own settings."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer

from distlm.forks import shared_state

_HYDRAS_OWN_CONFIGS = "hydra", "_dummy_empty_config_.yaml"


@contextmanager
def private_hydra(groups: Collection[str]) -> Iterator[None]:
    """Initialise Hydra afresh on distlm's configs, and afterwards put back whatever was there before.

    The program's own presets stay visible if they are in one of `groups`.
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
