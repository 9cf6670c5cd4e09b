"""Named implementations register themselves, whether they are built in or come from the user's plugins."""

import os
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module, metadata
from typing import Any, TypeVar

from distlm.errors import UserError

Entry = TypeVar("Entry")

PLUGINS = "DISTLM_PLUGINS"
"""This variable of the environment lists modules to import, with commas between them."""


def named_plugins() -> list[str]:
    return os.environ.get(PLUGINS, "").replace(",", " ").split()


class Registry(dict[str, Entry]):
    """This maps the values of `setting` to what the modules of `package`, and the plugins, have registered.

    Every look-up imports all of those. So a name, which may come from a stored model, never chooses the code.
    """

    def __init__(self, setting: str, package: str) -> None:
        self._setting, self._package = setting, package

    def register(self, name: str) -> Callable[[Entry], Entry]:
        def add(entry: Entry) -> Entry:
            if not entry.__module__.startswith(self._package):
                self._import_built_ins()
            if (owner := _full_name(self.get(name, entry))) != _full_name(entry):
                raise UserError(f"{self._setting}={name} is taken by {owner}; register another name")
            self[name] = entry
            return entry

        return add

    def __getitem__(self, name: str) -> Entry:
        self._import_built_ins()
        for module in (*_installed_plugins(), *named_plugins()):
            _import_plugin(module)
        if name not in self:
            cure = f"choose from {', '.join(sorted(self))}, or name the module that registers it in {PLUGINS}"
            raise UserError(f"there is no {self._setting}={name}; {cure}")
        return super().__getitem__(name)

    def _import_built_ins(self) -> None:
        for module in _modules_of(self._package):
            import_module(module)


def _full_name(entry: Any) -> str:
    return f"{entry.__module__}.{entry.__qualname__}"


@cache
def _modules_of(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}.")]


@cache
def _installed_plugins() -> list[str]:
    return [point.module for point in metadata.entry_points(group="distlm.plugins")]


def _import_plugin(module: str) -> None:
    try:
        import_module(module)
    except UserError:
        raise
    except Exception as error:
        cure = "give a module's name, which every node must have installed or on its PYTHONPATH"
        raise UserError(
            f"the plugin {module} cannot be imported ({type(error).__name__}: {error}); "
            f"{cure}, or see where it fails with DISTLM_DEBUG=1"
        ) from error
