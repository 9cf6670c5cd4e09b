"""Send a run folder to MLflow after the run has stopped."""

from dataclasses import replace

from distlm.config.schema import TrackingConfig
from distlm.errors import UserError
from distlm.store.folder import Folder, redact
from distlm.store.run_folder import CONFIG, read_config, read_status
from distlm.tracking.mirror import (
    PARENT_TAG,
    mirrored_ids,
    publish_group,
    send_measured,
    send_run,
    tracking_uri,
)


def sync(folder: Folder, asked: TrackingConfig) -> tuple[TrackingConfig, int]:
    """Send a run, or a sweep's runs. Return the settings used, and how many rows MLflow lacked."""
    if not asked.enabled:
        raise UserError("sync sends a run to MLflow, which tracking.enabled=false forbids; drop it")
    is_sweep = folder.is_folder() and folder.kind() == "sweep"
    names = folder.names() if is_sweep else []
    runs = [folder / name for name in names if folder.is_file(f"{name}/{CONFIG}")]
    states = {read_status(run)["state"] for run in (runs if is_sweep else [folder])}
    if "running" in states:
        raise UserError(f"{folder} is running, and its trainer sends it; sync it when it has stopped")
    if not runs:
        config = _settings(folder, asked, nested=True)
        return config, send_run(folder, config)

    config = _settings(runs[0], asked, nested=False)
    config = replace(config, uri=tracking_uri(folder, config))
    state = next(each for each in ("failed", "paused", "finished") if each in states)
    parent = publish_group(folder, config, state, {}, required=True, shown=folder)
    nested = replace(config, run_name=None, tags=config.tags | {PARENT_TAG: str(parent)})
    return config, sum(send_run(run, nested) for run in runs)


def send_results(folder: Folder, shown: Folder | None = None) -> None:
    """Bring MLflow up to date with what was measured of a run or a sweep, if it was tracked."""
    runs = (each for each in (folder, *(folder / name for name in folder.names())) if each.is_folder())
    if mirrored_ids(folder) and (run := next((each for each in runs if each.is_file(CONFIG)), None)):
        stored = read_config(run)["tracking"]
        config = TrackingConfig(uri=None if "***" in (stored["uri"] or "") else stored["uri"])
        if stored["enabled"] and redact(tracking_uri(folder, config)) in mirrored_ids(folder):
            send_measured(folder, config, shown)


def _settings(run: Folder, asked: TrackingConfig, nested: bool) -> TrackingConfig:
    """Return the tracking settings given now, filled in from those that the run was trained with."""
    stored = read_config(run)["tracking"]
    if not asked.uri and "***" in (stored["uri"] or ""):
        raise UserError(f"{run} does not keep the credentials of {stored['uri']}; give tracking.uri again")
    if not nested or (asked.uri and redact(tracking_uri(run, asked)) != stored["uri"]):
        stored["tags"].pop(PARENT_TAG, None)  # The parent's id is valid only in the run's original store.
    return TrackingConfig(
        uri=asked.uri or stored["uri"],
        experiment=asked.experiment or stored["experiment"],
        run_name=asked.run_name or stored["run_name"],
        tags=stored["tags"] | asked.tags,
        log_model=asked.log_model or stored["log_model"],
        register_as=asked.register_as or stored["register_as"],
    )
