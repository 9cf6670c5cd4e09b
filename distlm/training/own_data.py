"""Find the prepared data that a run was trained on."""

from contextlib import suppress

from distlm.config.schema import TrainConfig
from distlm.data.dataset import Dataset
from distlm.errors import UserError
from distlm.store.folder import Folder
from distlm.store.run_folder import KIND


def find_data(run: Folder, given: Dataset | None = None) -> Dataset | None:
    """Return data with the run's vocabulary and held-out text, if any can be reached, preferring `given`."""
    manifest = run.manifest(KIND)

    def fits(data: Dataset) -> bool:
        is_same = data.fingerprint == manifest["data_fingerprint"]
        return is_same or data.held_out_fingerprint == manifest.get("held_out_fingerprint")

    if given and fits(given):
        return given
    typed = TrainConfig(data=manifest["settings"].get("data")).data_paths
    for paths in filter(None, (manifest["data"], typed)):
        with suppress(UserError, OSError):
            if fits(data := Dataset.at(paths)):
                return data
    return None
