"""Named implementations that register themselves, so that adding one takes a single new file."""

import pkgutil
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

from distlm.errors import UserError

Entry = TypeVar("Entry")


class Registry(dict[str, Entry]):
    """Maps the values of `setting` to what the modules of `package` register. It imports them on demand."""

    def __init__(self, setting: str, package: str) -> None:
        self._setting, self._package = setting, package

    def register(self, name: str) -> Callable[[Entry], Entry]:
        return lambda entry: self.setdefault(name, entry)

    def __missing__(self, name: str) -> Entry:
        for module in pkgutil.iter_modules(import_module(self._package).__path__):
            import_module(f"{self._package}.{module.name}")
        if name not in self:
            raise UserError(f"there is no {self._setting}={name}; choose from {', '.join(sorted(self))}")
        return self[name]
