"""This module lets a command take paths, Hydra overrides and Hydra's own options together."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Exit, Option

from distlm.config.schema import TrainConfig
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.config.compose import Settings

Config = TypeVar("Config")

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*=|~[A-Za-z_][\w.@-]*(=|$)")
_REGISTERED = "model.encoder=", "softmax.name="


@dataclass
class CommandLine:
    """Holds a command's positional arguments, and the options that every command with settings has."""

    arguments: list[str] | None = None
    config_dir: Annotated[
        str | None, Option("--config-dir", "-cd", metavar="DIR", help="A folder of your own Hydra configs.")
    ] = None
    config_name: Annotated[
        str | None, Option("--config-name", "-cn", metavar="NAME", help="Your primary config in that folder.")
    ] = None
    cfg: Annotated[
        str | None, Option("--cfg", metavar="job", help="List every setting and do nothing else.")
    ] = None
    resolve: Annotated[bool, Option("--resolve", help="With --cfg, resolve interpolations.")] = False

    def __post_init__(self) -> None:
        if self.resolve and self.cfg is None:
            raise UserError("--resolve goes with --cfg job")
        if self.cfg not in (None, "job"):
            raise UserError(f"--cfg {self.cfg} is not supported; use --cfg job")
        self.paths = [each for each in self.arguments or () if not _is_override(each)]
        self.overrides = [each for each in self.arguments or () if _is_override(each)]

    def settings(
        self, schema: type[Config], defaults: Sequence[str] = (), **literals: str | list[str] | None
    ) -> "Settings[Config]":
        """Return the user's overrides on top of `defaults`. With `--cfg`, print the settings and exit."""
        from distlm.config.compose import Settings

        settings = Settings(
            schema, [*defaults, *self.overrides], self.config_dir, self.config_name, literals, defaults
        )
        if self.cfg:
            text = settings.as_yaml(self.resolve)
            if issubclass(schema, TrainConfig) and any(
                each.startswith(_REGISTERED) for each in self.overrides
            ):
                _check_names(settings.unchecked())  # type: ignore[arg-type]
            print(text, end="")
            raise Exit
        return settings


def _check_names(config: TrainConfig) -> None:
    """Refuse an encoder or an output layer that is not registered. This imports torch."""
    import numpy as np

    from distlm.model.size import Size

    Size(config, np.ones(3))


def _is_override(argument: str) -> bool:
    """Say whether an argument is a setting. A path that exists never is, even if it looks like one."""
    return bool(_OVERRIDE.match(argument)) and not os.path.exists(argument)


def takes_settings(usage: str, help: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorate a command whose first parameter is a `CommandLine`, so that Typer parses that one's fields."""
    positional, *options = inspect.signature(CommandLine).parameters.values()
    argument = Argument(metavar=f"{usage} [KEY=VALUE]...".strip(), help=help)
    positional = positional.replace(annotation=Annotated[list[str] | None, argument])

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def wrapper(**values: Any) -> None:
            line = CommandLine(**{each.name: values.pop(each.name) for each in (positional, *options)})
            command(line, **values)

        _, *own = inspect.signature(command).parameters.values()
        vars(wrapper)["__signature__"] = inspect.Signature([positional, *own, *options])
        wrapper.__name__, wrapper.__doc__, wrapper.__annotations__ = command.__name__, command.__doc__, {}
        return wrapper

    return decorate
