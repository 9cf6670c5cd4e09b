"""`distlm plan` predicts a run on each of some clusters, and says where more nodes stop paying."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from distlm.config.compose import AUTOMATIC, Settings
from distlm.config.schema import PlanConfig, as_typed
from distlm.config.values import as_time
from distlm.data.dataset import Dataset
from distlm.data.synthetic import counts_like, scaled_to
from distlm.errors import UserError
from distlm.machine import local_cores, topology, total_bytes
from distlm.model.network import Size
from distlm.parallel.layout import Hardware
from distlm.planning.costs import TYPICAL_GPU_TFLOPS, Speeds
from distlm.planning.layouts import check_layout
from distlm.planning.planner import COLUMNS, Planner, calibrate
from distlm.planning.recipe import speed_up, tokens_seen, tokens_worth
from distlm.planning.scoring_speed import scoring_note, scoring_rates
from distlm.store.folder import Folder
from distlm.store.results import ResultFolder
from distlm.store.run_folder import REPORT
from distlm.studies.scaling_law import Law
from distlm.tables import Column, Row, as_csv, as_text
from distlm.training.request import fill_in


class KnownLaw(NamedTuple):
    law: Law
    vocab_size: int
    """The law's sizes count the parameters of networks with this vocabulary."""


_DEFAULT_LAW = KnownLaw(Law(2.276, 374.4, 0.3259, 321.8, 0.3259, 0.25), 50_000)
"""This is the law of the study in `docs/experiments.md`."""
_CORES_A_GPU = 8
_WORTH_IN_TIME, _WORTH_IN_PERPLEXITY = 1.4, 1.01  # Twice the nodes pay if they gain one of these factors.
_TABLE = "plan.csv"
_CLUSTER_COLUMNS = [
    Column("nodes", "nodes", "d"),
    Column("model", "model"),
    Column("batch_size", "batch", ",d"),
    Column("layout", "layout"),
    Column("tokens", "tokens seen", ",d"),
    Column("hours", "hours", ",.3g"),
    Column("node_hours", "node-hours", ",.3g"),
    Column("relative_perplexity", "relative perplexity", ".3f"),
    Column("perplexity", "perplexity", ".1f"),
    Column("note", "note"),
]


def find_law(report: Folder) -> KnownLaw:
    file = report if report.is_file() else report / REPORT
    try:
        laws = [each["scaling_law"] for each in file.get_json("") if each["scaling_law"]]
        (found,) = [
            KnownLaw(Law(*(float(law[key]) for key in Law._fields)), law["vocab_size"]) for law in laws
        ]
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        cure = "make it with distlm report, from the runs of one scaling study"
        raise UserError(f"--study {report} is not a report with one scaling law; {cure}") from error
    return found


class Plan:
    """This is the best run on one cluster."""

    def __init__(self, settings: Settings[PlanConfig], counts: np.ndarray, speeds: Speeds) -> None:
        self._settings, self.request = settings, fill_in(settings, _hardware, speeds, counts)
        self.hardware = _hardware(self.request.config)
        check_layout(config := self.request.config, len(counts))
        self.is_automatic = self.request.recipe in AUTOMATIC
        self.rows, self.layout = Planner(config, counts, self.hardware, speeds).plan(self.is_automatic)
        self.config = replace(config, train=replace(config.train, batch_size=self.layout["batch_size"]))
        self.rate = rate = self.layout["tokens_per_second"]
        self.tokens = tokens_seen(config, int(counts.sum()), rate)
        # A batch's cost is known only under Muon.
        if config.device == "cpu" and self.is_automatic and config.optimizer.name == "muon":
            self.layout["speed_up"] = speed_up(config, counts, rate, speeds)

    def perplexity(self, known: KnownLaw, corpus: int) -> float:
        size = Size(self.config, counts_like(10**9, known.vocab_size)).network_parameters
        return float(known.law.perplexity(size, tokens_worth(self.config, corpus, self.tokens)))

    @property
    def command(self) -> str:
        """Every choice is written out, since the recipe could choose otherwise by the cluster's speed."""
        settings, config = self._settings, self.config
        words = [
            each for each in settings.overrides if not each.lstrip("+").startswith(("cluster.", "corpus."))
        ]
        words += [f"{key}={as_typed(value)}" for key, value, _ in self.request.choices]
        words += [each.replace("softmax=", "softmax.name=") for each in self.layout["overrides"]]
        words += ["ray.address=auto"] * (self.hardware.nodes > 1 and not config.ray.address)
        latest = {word.partition("=")[0]: word for word in words}
        options = {"--config-dir": settings.config_dir, "--config-name": settings.config_name}
        options["--run"] = None if config.run else "runs/planned"
        paths = ["DATA"] if config.corpus.tokens else config.data_paths * ("data" not in latest)
        given = [word for option, value in options.items() if value for word in (option, value)]
        return shlex.join(["distlm", "train", *paths, *given, *latest.values()])


class Plans:
    def __init__(self, points: Sequence[Settings[PlanConfig]], study: KnownLaw | None) -> None:
        """The points differ in their nodes, which rise. This machine is timed once, for all of them."""
        config = points[0].unchecked()
        if config.parallel.scheme != "mesh":
            raise UserError("plan has a model of the mesh only; measure hogwild with distlm bench")
        counts, distinct_tokens = _corpus(config)
        self._counts = counts
        self._speeds = Speeds.typical("cuda", TYPICAL_GPU_TFLOPS / config.cluster.gpu_tflops)
        if config.device == "cpu":
            on_one_core = fill_in(points[0], lambda _: Hardware(1, 1), counts=counts)
            self._speeds = calibrate(on_one_core.config, counts)
        plans = [Plan(point, counts, self._speeds) for point in points]
        is_deep = plans[0].config.model.encoder == "deep"
        law = study or (_DEFAULT_LAW if plans[0].is_automatic and is_deep else None)
        scores = [plan.perplexity(law, distinct_tokens) if law else 1.0 for plan in plans]

        self.clusters, best = list[Row](), 0
        for at, (plan, score) in enumerate(zip(plans, scores, strict=True)):
            model, nodes, hours = plan.config.model, plan.hardware.nodes, plan.layout["hours"]
            if law:
                gain = math.log(plans[best].layout["hours"] / hours, _WORTH_IN_TIME)
                gain += math.log(scores[best] / score, _WORTH_IN_PERPLEXITY)
            else:  # Only the speed then says what a budget is worth.
                gain = math.log(plan.rate / plans[best].rate, _WORTH_IN_TIME)
            best = at if (pays := gain >= math.log2(nodes / plans[best].hardware.nodes)) else best
            row = {"nodes": nodes, "model": f"{model.features} x {model.layers}"}
            row["tokens"] = round(plan.tokens)
            row |= {key: plan.layout[key] for key in ("batch_size", "layout", "tokens_per_second", "hours")}
            row |= {"node_hours": nodes * hours, "pays": pays}
            row |= {"relative_perplexity": score / scores[0]} if law else {}
            self.clusters.append(row | ({"perplexity": score} if study else {}) | {"command": plan.command})
        for at, row in enumerate(self.clusters):
            row["recommended"] = at == best
        self.best, self._chosen = plans[best], self.clusters[best]

    def as_json(self) -> dict[str, Any]:
        found = {"predictions": self.best.rows, "recommended": self.best.layout, "clusters": self.clusters}
        return found | {"scoring_tokens_per_second": self._scoring_rates, "command": self.best.command}

    @property
    def _scoring_rates(self) -> dict[str, float]:
        on_cpus = self.best.config.device == "cpu"
        return scoring_rates(self.best.config, self._counts, self._speeds if on_cpus else Speeds())

    def lines(self, files: Sequence[str]) -> list[str]:
        best, config, hardware = self.best.layout, self.best.config, self.best.hardware
        is_one, on_cpus = len(self.clusters) == 1, config.device == "cpu"
        note = ", ".join(filter(None, ("recommended", best["note"])))
        rows = [*(row for row in self.best.rows if row != best), best | {"note": note}]
        notes = [
            "recommended" if row["recommended"] else "" if row["pays"] else "does not pay"
            for row in self.clusters
        ]
        clusters = [row | {"note": note} for row, note in zip(self.clusters, notes, strict=True)]
        found = [self._title, as_text(rows, COLUMNS) if is_one else as_text(clusters, _CLUSTER_COLUMNS)]
        if not is_one:
            found.append("A model is features x layers.")
        found.append("A layout is vocabulary shards x data shards x threads. Hours leave validation out.")
        if not self.clusters[-1]["recommended"]:
            found.append(f"A cluster of more than {hardware.nodes} does not pay.")
        if any("extrapolated" in row["note"] for row in rows):
            found.append("Extrapolated figures go beyond the two cores on which they were checked.")
        if hardware.gpus > hardware.nodes * hardware.cores:
            found.append("Each GPU needs a core, so some would stay idle.")
        if not on_cpus:
            found.append("A GPU's speed is an unchecked guess. Measure these settings with distlm bench.")
        if is_one and (perplexity := self._chosen.get("perplexity")):
            found.append(f"If the study's law holds this far, the perplexity will be about {perplexity:.0f}.")
        if "speed_up" in best and hardware.nodes * hardware.cores > 1:
            found.append(
                f"The run reaches its perplexity {best['speed_up']:.3g} times as soon as one core would."
            )
        found.append(f"Once it is trained, {scoring_note(self._scoring_rates, config.model.fast)}.")
        found += [f"The table and its plot are in {' and '.join(files)}."] * bool(files)
        found.append(f"Recommended: {' '.join(best['overrides'])}")
        if config.corpus.tokens:
            found.append("Prepare the whole corpus, and put its folder in the place of DATA:")
        return [*found, self.best.command]

    @property
    def _title(self) -> str:
        config, hardware, corpus = self.best.config, self.best.hardware, int(self._counts.sum())
        epochs, budget, cluster = self.best.tokens / corpus, config.train.budget, config.cluster
        length = f"{as_time(budget)} on" if budget else f"{epochs:.4g} epoch{'s' * (epochs != 1)} of"
        node = f"{hardware.cores} cores like this machine's, {hardware.node_bytes / 2**30:.0f} GiB a node"
        if config.device != "cpu":
            kind = f"{cluster.gpu_tflops:g} TFLOP/s and {cluster.gpu_gib:g} GiB"
            node = (
                f"{hardware.cores} cores, with {cluster.gpus} GPU{'s' * (cluster.gpus > 1)} of {kind} a node"
            )
        nodes = "nodes of" if len(self.clusters) > 1 else f"{hardware.nodes} x"
        return f"Predicted for {length} {corpus:,} tokens, V={len(self._counts):,}, on {nodes} {node}"


def plan_folder(folder: Folder) -> ResultFolder:
    from distlm.studies.plots import PLAN_PLOT, files_of

    return ResultFolder(folder, [_TABLE, *files_of([PLAN_PLOT])])


def publish(plans: Plans, folder: ResultFolder) -> list[str]:
    from distlm.studies.plots import plot_plan

    folder.put(_TABLE, as_csv(plans.clusters))
    return [str(folder / name) for name in (_TABLE, *plot_plan(plans.clusters, folder))]


def _corpus(config: PlanConfig) -> tuple[np.ndarray, int]:
    """Return the counts of an epoch's words, and how many of its tokens are no repeats."""
    tokens, words = config.corpus.tokens, config.corpus.vocab_size
    if config.train.weights and (tokens or not config.data_paths):
        raise UserError("train.weights needs the whole of each data set; give those, and drop corpus.*")
    if config.data_paths and words:
        raise UserError("prepared data has a vocabulary of its own; drop corpus.vocab_size, or the data")
    if config.data_paths:
        data = Dataset.at(config.data_paths).weighted(config.train.weights)
        if not tokens:
            return data.counts(), int(data.held("train").sum())
        if tokens < data.tokens("train"):
            raise UserError(f"corpus.tokens is the whole corpus's size, and its sample {data} is larger")
        return scaled_to(tokens, data.counts()), tokens
    if not (tokens and words) or not 3 <= words <= tokens:
        raise UserError("give prepared data, or corpus.tokens and a corpus.vocab_size from 3 to that")
    return counts_like(tokens, words), tokens


def _hardware(config: PlanConfig) -> Hardware:
    cluster = config.cluster
    memory = cluster.memory_gib * 2**30 if cluster.memory_gib else total_bytes()
    cores, built = (cluster.cores, None) if cluster.cores else (local_cores(), topology())
    gpus = cluster.nodes * cluster.gpus * (config.device == "cuda")
    if gpus and not cluster.cores:  # The machine that plans is seldom one of the GPUs' nodes.
        cores, built = _CORES_A_GPU * cluster.gpus, None
    return Hardware(cluster.nodes, cores, cluster.link_gbps, memory, built, gpus, cluster.gpu_gib * 2**30)
