"""Package a model folder as an MLflow model. It names `distlm` as its loader, so nothing is pickled."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distlm import __version__
from distlm.store.folder import Folder

_DESCRIPTION = "MLmodel"

Save = Callable[[Folder], None]


def write_mlflow_model(save: Save, out: Folder) -> None:
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    import mlflow.pyfunc

    with _flavour(save) as flavour, tempfile.TemporaryDirectory() as scratch:
        mlflow.pyfunc.save_model(scratch, **flavour)
        files = [path for path in Path(scratch).rglob("*") if path.is_file()]
        # The MLmodel file is written last, because it makes the folder a model.
        for path in sorted(files, key=lambda path: path.name == _DESCRIPTION):
            out.put(path.relative_to(scratch).as_posix(), path.read_bytes())


def log_mlflow_model(save: Save, uri: str, run_id: str) -> str:
    """Log the model and return its URI. This sets the tracking store for the whole process."""
    import mlflow.pyfunc

    mlflow.set_tracking_uri(uri)
    # Otherwise MLflow would take the environment's experiment, which may be another, or deleted.
    mlflow.set_experiment(experiment_id=mlflow.get_run(run_id).info.experiment_id)
    with _flavour(save) as flavour:
        logged = mlflow.models.Model.log(None, mlflow.pyfunc, name="model", run_id=run_id, **flavour)
    return str(logged.model_uri)


@contextmanager
def _flavour(save: Save) -> Iterator[dict[str, Any]]:
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    results = {"log10_prob": "double", "perplexity": "double", "tokens": "long", "oov": "long"}
    results |= {"bits_per_byte": "double"}
    signature = ModelSignature(
        None,  # With an input schema, MLflow would refuse a list or take any frame's first column.
        Schema([ColSpec(kind, name) for name, kind in results.items()]),
        ParamSchema([ParamSpec("share_unknown", "boolean", True)]),
    )
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # No input example is given, because MLflow would load the whole model here to try it.
        warnings.filterwarnings("ignore", ".*input example was not provided")
        save(folder := Folder(scratch) / "model")
        yield {
            "loader_module": "distlm",
            "data_path": folder.location,
            "signature": signature,
            "pip_requirements": [f"distlm=={__version__}"],
        }
