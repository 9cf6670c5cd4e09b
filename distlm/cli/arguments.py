"""The arguments that commands share: common options, Hydra's settings, and the paths of files and models."""

import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from typer import Argument, Exit, Option

from distlm.config.schema import TrainConfig
from distlm.errors import UserError

if TYPE_CHECKING:
    from distlm.config.compose import Settings
    from distlm.scoring.handle import Handle
    from distlm.store.folder import Entry, Folder

Config = TypeVar("Config")

_OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./@-]*=|~[A-Za-z_][\w.@-]*(=|$)")
_REGISTERED = "model.encoder=", "softmax.name="

ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model folder, a run folder or an ARPA file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Fast = Annotated[
    bool | None, Option(help="Approximate: skip a network's normaliser. Only recipe=fast does so by default.")
]
InferUnknown = Annotated[
    bool, Option("--infer-unknown", help="Guess an unknown word's features from its contexts and spelling.")
]
ShareUnknown = Annotated[
    bool, Option(help="Share the probability of <unk> among the words that it stands for. eval does not.")
]
Vectors = Annotated[
    Literal["input", "output"],
    Option("--vectors", metavar="input|output", help="The word features, or the output layer's rows."),
]


def option(metavar: str, help: str, default: Any = None, names: str = "", **limits: Any) -> Any:
    """Declare an option, as its parameter's default. Without `names` it is called after the parameter."""
    return Option(default, *names.split(), metavar=metavar, help=help, **limits)


def flag(names: str, help: str) -> Any:
    return Option(False, *names.split(), help=help)


@dataclass
class CommandLine:
    """Holds a command's positional arguments, and the options that every command with settings has."""

    arguments: list[str] | None = None
    config_dir: str | None = option("DIR", "A folder of your own Hydra configs.", names="--config-dir -cd")
    config_name: str | None = option("NAME", "Your primary config in that folder.", names="--config-name -cn")
    cfg: str | None = option("job", "List every setting and do nothing else.", names="--cfg")
    resolve: bool = flag("--resolve", "With --cfg, resolve interpolations.")

    def __post_init__(self) -> None:
        if self.resolve and self.cfg is None:
            raise UserError("--resolve goes with --cfg job")
        if self.cfg not in (None, "job"):
            raise UserError(f"--cfg {self.cfg} is not supported; use --cfg job")
        self.paths = [argument for argument in self.arguments or () if not _is_override(argument)]
        self.overrides = [argument for argument in self.arguments or () if _is_override(argument)]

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
            has_names = any(override.startswith(_REGISTERED) for override in self.overrides)
            if has_names and issubclass(schema, TrainConfig):
                _check_names(settings.unchecked())  # type: ignore[arg-type]
            print(text, end="")
            raise Exit
        return settings


def _check_names(config: TrainConfig) -> None:
    """Refuse an encoder or an output layer that is not registered. This imports torch."""
    import numpy as np

    from distlm.model.network import Size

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
            line = CommandLine(**{field.name: values.pop(field.name) for field in (positional, *options)})
            command(line, **values)

        _, *own = inspect.signature(command).parameters.values()
        vars(wrapper)["__signature__"] = inspect.Signature([positional, *own, *options])
        wrapper.__name__, wrapper.__doc__, wrapper.__annotations__ = command.__name__, command.__doc__, {}
        return wrapper

    return decorate


def find_model(
    path: str, fast: bool | None, share_unknown: bool, infer_unknown: bool, device: str = "cpu"
) -> "Handle":
    from distlm.scoring.handle import Handle
    from distlm.store.folder import Folder

    return Handle.to(Folder(path), fast, share_unknown, infer_unknown, device)


def expand_stdin(path: str) -> str:
    return "/dev/stdin" if path == "-" else path


def input_file(path: str) -> "Entry":
    from distlm.store.folder import Folder

    if (entry := Folder(expand_stdin(path)).entry()) is None:
        raise UserError(f"{Folder(path)} does not exist; check the path")
    if entry.is_folder:
        raise UserError(f"{entry.place} is a folder; give one file")
    return entry


def new_file(path: str, option: str = "--out") -> "Folder":
    from distlm.store.folder import Folder

    if (file := Folder(path)).exists():
        raise UserError(f"{file} exists; delete it, or choose another {option}")
    return Folder.for_output(path, option)
