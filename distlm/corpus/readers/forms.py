"""Judge the form in which a file is to be read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from distlm.config.schema import ReadingConfig

Config = TypeVar("Config", bound=ReadingConfig)


def as_trained(config: Config, trained: Mapping[str, Any]) -> Config:
    """Return the settings for reading text for a model, given those with which its training text was read."""
    is_inherited = config.record == "auto" and trained.get("record") == "paragraph"
    return replace(config, record="paragraph") if is_inherited else config
