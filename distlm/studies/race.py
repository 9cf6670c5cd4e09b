"""A race gives distlm and its rivals the same times on the same cores, and compares their perplexities.

distlm's time is that of a whole run under `train.budget`, with its start, validations and checkpoints.
A rival's is all training.
"""

import logging
import time
from dataclasses import asdict, replace

from distlm.config.compose import Settings
from distlm.config.schema import BenchConfig
from distlm.config.values import as_time
from distlm.data.dataset import Dataset, fingerprint
from distlm.data.examples import reach_of
from distlm.errors import UserError
from distlm.machine import local_cores
from distlm.model.devices import denormals_flushed
from distlm.parallel.layout import Layout
from distlm.runtime.connection import address_of
from distlm.runtime.local_group import LocalGroup
from distlm.scoring.evaluation import evaluate_split
from distlm.scoring.loading import open_model
from distlm.store import run_folder
from distlm.store.folder import Folder
from distlm.studies.bench import add_measurement, stored_measurements
from distlm.studies.plots import plot_race
from distlm.studies.probe import kernel_rate, machine
from distlm.studies.results import RACE_TABLE
from distlm.studies.rivals import RIVALS, Rival
from distlm.tables import Column, Row, as_csv, as_text, dotted
from distlm.training.request import Request, fill_in, slowness_of_workers
from distlm.training.run import train_run

_SCRATCH = ".distlm-race"
COLUMNS = [
    Column("method", "method"),
    Column("budget", "budget, s", ",g"),
    Column("seconds", "took, s", ",.0f"),
    Column("features", "features"),
    Column("tokens", "tokens", ",d"),
    Column("valid_perplexity", "validation perplexity", ",.1f"),
]

log = logging.getLogger(__name__)


def race(settings: Settings[BenchConfig], out: Folder) -> str:
    """Run whatever `out` does not hold yet. Write the table and the plot, and return the table as text."""
    config = settings.unchecked()
    workers = (config.parallel.vocab or 1) * (config.parallel.data or 1)
    if workers > 1 or config.device != "cpu" or address_of(config.ray) != "local":
        raise UserError(
            "bench.budgets compares single processes on this machine's CPU; set only parallel.threads"
        )
    if not config.data_paths or not (data := Dataset.at(config.data_paths).without_copies()).tokens("valid"):
        raise UserError("bench.budgets needs prepared data with a validation split: distlm bench DATA")
    data.require_text("bench.budgets")
    threads, stored, rows = config.parallel.threads or local_cores(), stored_measurements(out), list[Row]()
    values = dotted(asdict(config))
    given = [(key, values[key]) for key in sorted(settings.given().keys) if not key.startswith("bench.")]
    for budget in config.bench.budgets:
        for method in ("distlm", *RIVALS):
            own = config.seed if method in RIVALS else given
            key = fingerprint([method, budget, threads, data.fingerprint, machine("cpu"), own])
            if not (row := next((each for each in stored if each["key"] == key), None)):
                log.info("training %s for %s", method, as_time(budget))
                if method in RIVALS:
                    found = _rival(method, data, budget, threads, config.seed)
                else:
                    found = _distlm(settings, data, budget, threads, out / _SCRATCH)
                row = {"key": key, "method": method, "threads": threads, "budget": budget} | found
                add_measurement(out, row)
            rows.append({name: value for name, value in row.items() if name != "key"})
    out.put(RACE_TABLE, as_csv(rows))
    return f"{as_text(rows, COLUMNS)}\nIn {out}: {', '.join([RACE_TABLE, *plot_race(rows, out)])}"


def _distlm(settings: Settings[BenchConfig], data: Dataset, budget: float, threads: int, run: Folder) -> Row:
    layout = "parallel.vocab=1", "parallel.data=1", f"parallel.threads={threads}"
    limits = f"train.budget={budget}", "tracking.enabled=false"
    overrides = "model.cross_records=true", *settings.overrides, *layout, *limits
    settings = replace(settings, overrides=overrides, literals={**settings.literals, "run": run.location})
    run.delete("")  # A run that was cut short cannot be timed.
    started, request = time.monotonic(), fill_in(settings, slowness=slowness_of_workers)
    train_run(Request(request.config.of_training(), request.recipe, request.choices), started)
    seconds, model = time.monotonic() - started, request.config.model
    tokens = round(run.manifest(run_folder.KIND)["epochs"] * data.tokens("train"))
    found = evaluate_split(open_model(run), reach_of(model), data, "valid").perplexity
    run.delete("")
    return {"seconds": seconds, "features": model.features, "tokens": tokens, "valid_perplexity": found}


def _rival(name: str, data: Dataset, budget: float, threads: int, seed: int) -> Row:
    def measure(rival: Rival) -> Row:
        with denormals_flushed():
            tokens, found = rival.train(budget), rival.perplexity()
        return {"seconds": budget, "features": rival.width, "tokens": tokens, "valid_perplexity": found}

    operations = budget * kernel_rate(threads)
    group = LocalGroup(Layout(threads=threads)).build(lambda _: Rival(name, data, operations, seed))
    return group.call(measure)[0]
