"""This module submits a distlm command through the Ray Jobs API, and follows its log."""

import asyncio
import logging
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import yaml
from aiohttp import ClientError
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus

from distlm.errors import DistlmError, Interrupted, UserError
from distlm.registry import PLUGINS, named_plugins
from distlm.runtime.probes import accepts
from distlm.runtime.ray_patches import job_client
from distlm.store.folder import redact

_CONFIGS = "distlm_job_configs"
_CONFIG_DIR, _CONFIG_NAME = ("--config-dir", "-cd"), ("--config-name", "-cn")
_STOP_WAIT = {"RAY_JOB_STOP_WAIT_TIME_S": "120"}  # Ray's own 3 s may not be enough to save
_TIMEOUT_SECONDS = 10, 60  # to connect, and to answer
_NOISY = "dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env.packaging"
_PYTHON_CURE = "the cluster's `python` must be the one that has Ray, with distlm's dependencies"


class Jobs:
    def __init__(self, address: str) -> None:
        self._address = address if "://" in address else f"http://{address}"
        if not self._address.startswith(("http://", "https://")):
            raise UserError(f"--address {redact(address)} is not a dashboard's URL; use http://HEAD:8265")
        logging.getLogger("ray").setLevel(logging.ERROR)
        for name in _NOISY:
            logging.getLogger(f"ray.{name}").setLevel(logging.ERROR)
        cure = "check --address, which is the dashboard's URL, as in http://HEAD:8265"
        with self._translate_errors(UserError, cure), patch.dict(os.environ):
            for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray would prefer them to the argument
                os.environ.pop(name, None)
            self._client = job_client(self._address, *_TIMEOUT_SECONDS)

    def submit(self, command: Sequence[str], environment: dict[str, Any], name: str | None) -> str:
        """Start a job that carries this copy of distlm with it, and return its submission id."""
        with tempfile.TemporaryDirectory() as staging:
            modules = [_staged_package(Path(staging)), *_plugin_folders(Path(staging))]
            command, configs = _with_configs_staged(command, Path(staging), "working_dir" in environment)
            environment = environment | {
                "py_modules": [*map(str, modules + configs), *environment.get("py_modules", [])],
                "env_vars": _STOP_WAIT
                | {name: os.environ[name] for name in ("DISTLM_DEBUG", PLUGINS) if name in os.environ}
                | environment.get("env_vars", {}),
            }
            entrypoint = shlex.join(["exec", "python", "-P", "-m", "distlm", *command])
            with self._translate_errors(UserError, "check --runtime-env, and that --submission-id is new"):
                job = self._client.submit_job(
                    entrypoint=entrypoint, runtime_env=environment, submission_id=name
                )
                return str(job)

    def follow(self, name: str, show: Callable[[str], None]) -> int:
        """Show the job's log until it ends, and return its exit code."""

        async def tail() -> None:
            async for text in self._client.tail_job_logs(name):
                show(text)

        still = f"job {name} may still be running: see `ray job status {name}`"
        try:
            with self._translate_errors(DistlmError, still):
                asyncio.run(tail())
                while not (job := self._client.get_job_info(name)).status.is_terminal():
                    time.sleep(1)
        except KeyboardInterrupt:
            stop = shlex.join(["ray", "job", "stop", "--address", redact(self._address), name])
            raise Interrupted(f"job {name} is still running; `{stop}` saves and stops it") from None
        if job.status == JobStatus.STOPPED:
            raise Interrupted(f"job {name} was stopped; submit the same command again to go on")
        if job.status == JobStatus.SUCCEEDED:
            return 0
        if job.driver_exit_code == 127 or "ModuleNotFoundError" in (job.message or ""):
            raise UserError(f"job {name} could not start distlm; {_PYTHON_CURE}, or use --runtime-env")
        if job.driver_exit_code is None or job.driver_exit_code <= 0:
            reason = (job.message or "no reason given").strip().splitlines()
            raise DistlmError(f"job {name} failed: {' ... '.join(dict.fromkeys([reason[0], reason[-1]]))}")
        return int(job.driver_exit_code)

    @contextmanager
    def _translate_errors(self, kind: type[DistlmError], cure: str) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:  # Ray looks for a token before it connects.
            parts = urlsplit(self._address)
            if not accepts((parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80))):
                raise kind(f"nothing answers at {self._address}; {cure}") from error
            cure = "set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to the cluster's token"
            raise UserError(f"there is no token for {self._address}, or it was refused; {cure}") from error
        except ConnectionError as error:
            raise kind(f"nothing answers at {self._address}; {cure}") from error
        except (OSError, RuntimeError, ValueError, TypeError, KeyError, ClientError) as error:
            lines = [text for line in str(error).splitlines() if (text := line.strip(". "))]
            reason = lines[-1] if lines else type(error).__name__
            raise kind(f"the job server at {self._address}: {reason}; {cure}") from error


def read_environment(path: str) -> dict[str, Any]:
    """Read a Ray runtime environment from YAML or JSON."""
    try:
        found = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except OSError as error:
        raise UserError(f"--runtime-env {path} cannot be read ({error.strerror}); check the path") from error
    except yaml.YAMLError as error:
        raise UserError(f"--runtime-env {path} is not valid YAML: {error}") from error
    if not isinstance(found, dict) or not isinstance(found.get("env_vars", {}), dict):
        raise UserError(f"--runtime-env {path} must hold `key: value` settings, as must its env_vars")
    if not isinstance(found.get("py_modules", []), list):
        raise UserError(f"py_modules in --runtime-env {path} must be a list")
    return found


def _staged_package(staging: Path) -> Path:
    """Copy the package for upload, with `conf` inside it, because a checkout keeps `conf` beside it."""
    for package in ("distlm", "distlm.conf"):
        source, target = str(resources.files(package)), staging.joinpath(*package.split("."))
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    return staging / "distlm"


def _plugin_folders(staging: Path) -> Iterator[Path]:
    """Yield the package of each plugin that is here. Any other is taken to be on the cluster."""
    for spec in filter(None, map(find_spec, {name.partition(".")[0] for name in named_plugins()})):
        if spec.submodule_search_locations is None:  # Ray uploads only folders, so a lone module becomes one.
            (staging / spec.name).mkdir()
            shutil.copyfile(str(spec.origin), staging / spec.name / "__init__.py")
        yield from map(Path, spec.submodule_search_locations or [str(staging / spec.name)])


def _with_configs_staged(
    command: Sequence[str], staging: Path, has_folder: bool
) -> tuple[list[str], list[Path]]:
    """Stage a local --config-dir as a package for upload. Any other is taken to be on the cluster."""
    words = []
    for word in command:
        words += word.split("=", 1) if word.startswith("--config-") else [word]
    positions = [position + 1 for position, word in enumerate(words[:-1]) if word in _CONFIG_DIR]
    if not positions and not has_folder and any(word in _CONFIG_NAME for word in words):
        raise UserError("a job does not see this working folder; add --config-dir to say what to send")
    if not positions or not (source := Path(words[positions[-1]]).expanduser()).is_dir():
        return words, []
    package = staging / _CONFIGS
    package.mkdir()
    (package / "__init__.py").touch()
    for file in source.rglob("*"):
        name = file.relative_to(source)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if file.suffix in (".yaml", ".yml") and file.is_file() and not is_hidden:
            (package / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, package / name)
    words[positions[-1]] = f"pkg://{_CONFIGS}"
    return words, [package]
