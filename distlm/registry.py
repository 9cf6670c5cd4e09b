"""Named implementations register themselves, whether they are built in or come from the user's plugins."""

import os
import pkgutil
from collections.abc import Callable
from importlib import import_module, metadata
from typing import TypeVar

from distlm.errors import UserError

Entry = TypeVar("Entry")

PLUGINS = "DISTLM_PLUGINS"
"""This variable of the environment lists modules to import, with commas between them."""


def named_plugins() -> list[str]:
    return os.environ.get(PLUGINS, "").replace(",", " ").split()


class Registry(dict[str, Entry]):
    """This maps the values of `setting` to what the modules of `package`, and the plugins, have registered.

    A name that is not known yet has them all imported. So a name, which may come from a stored model, never
    chooses the code to import.
    """

    def __init__(self, setting: str, package: str) -> None:
        self._setting, self._package = setting, package

    def register(self, name: str) -> Callable[[Entry], Entry]:
        def add(entry: Entry) -> Entry:
            if not entry.__module__.startswith(self._package):
                self._import_built_ins()
            if (owner := self.get(name, entry).__module__) != entry.__module__:
                raise UserError(f"{self._setting}={name} is taken by {owner}; register another name")
            self[name] = entry
            return entry

        return add

    def __missing__(self, name: str) -> Entry:
        self._import_built_ins()
        if name not in self:
            _import_plugins()
        if name not in self:
            cure = f"choose from {', '.join(sorted(self))}, or name the module that registers it in {PLUGINS}"
            raise UserError(f"there is no {self._setting}={name}; {cure}")
        return self[name]

    def _import_built_ins(self) -> None:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")


def _import_plugins() -> None:
    installed = [point.module for point in metadata.entry_points(group="distlm.plugins")]
    for module in installed + named_plugins():
        try:
            import_module(module)
        except ImportError as error:
            cure = "install it on every node, or put its folder on their PYTHONPATH"
            raise UserError(f"the plugin {module} cannot be imported ({error}); {cure}") from error
