"""`afpe-monai tune`: search the scales with Optuna, on the validation split."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from afpe_monai.analysis.report import format_cell
from afpe_monai.analysis.search import read_box_shapes
from afpe_monai.analysis.tuning import write_search_report
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.settings import check_values
from afpe_monai.errors import InputError, list_problems, unknown_name
from afpe_monai.experiments.processes import Job, run_jobs
from afpe_monai.experiments.progress import Progress, resumable
from afpe_monai.experiments.recipe import DIGEST, Checker, Recipe, Setup, evaluate, portable, refuse_reserved
from afpe_monai.experiments.runs import refuse_unused
from afpe_monai.experiments.space import Space, find_space, tidy
from afpe_monai.experiments.storage import Storage
from afpe_monai.files import write_json
from afpe_monai.versioning import stamp

logger = logging.getLogger(__name__)

SAMPLERS = ("random", "tpe")
STATES = {
    TrialState.RUNNING: "unfinished",
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}
RANDOM_TRIALS = 10  # before TPE models the scores
UNPRUNED_TRIALS = 5  # before a trial is stopped for falling behind their median


@dataclass(frozen=True)
class Search:
    """All that a trial needs to know."""

    recipe: Recipe
    space: Space
    metric: str
    sampler: str
    seed: int

    def strategy(self, number: int) -> dict[str, Any]:
        """A sampler and a pruner. Each trial has its own seed, or every process would draw the same."""
        seed = int(np.random.SeedSequence([self.seed, number]).generate_state(1)[0])
        if self.sampler == "random":
            return {"sampler": optuna.samplers.RandomSampler(seed), "pruner": optuna.pruners.NopPruner()}
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        return {"sampler": sampler, "pruner": optuna.pruners.MedianPruner(UNPRUNED_TRIALS)}


def tune(
    recipe: Recipe,
    output: Path,
    *,
    trials: int = 50,
    sampler: str = "random",
    low: Any = None,
    high: Any = None,
    log: bool = False,
    seed: int = 0,
    boxes: Path | None = None,
    jobs: int = 1,
) -> str:
    """Fill `output` up to `trials` trials, write the best scales and a report, and return a summary to print.

    Raises `InputError` at the end if any trial failed.
    """
    if sampler not in SAMPLERS:
        raise unknown_name("sampler", sampler, SAMPLERS)
    check_values({"seed": seed})
    refuse_reserved(recipe.settings, ["scales"])
    box_shapes = read_box_shapes(boxes) if boxes else None
    space, setup = find_space(Checker(recipe), low, high, log)
    refuse_unused(output, setup.idle, "tied_axes")
    if boxes and list(space.ranges) != ["row", "column"]:
        raise InputError("--boxes needs a search of a row and a column scale, as chestx_afpe has.")
    search = Search(recipe, space, setup.metric, sampler, seed)
    method = {
        "bundle": recipe.bundle.name,
        "sampler": sampler,
        "ranges": space.ranges,
        "log": log,
        "seed": seed,
    }
    failures: list[str] = []

    with closing(Storage(output)) as storage, resumable():
        storage.open(setup.metric, {**method, **portable(recipe.changes), DIGEST: setup.digest}, setup.cohort)

        def queue() -> Iterator[Job]:
            while (number := storage.claim(trials - len(failures))) is not None:
                log_file = storage.trial_folder(number) / "log.txt"
                yield Job(str(number), partial(run_trial, search, output, number), log_file)

        progress = Progress(trials, storage.count(TrialState.COMPLETE, TrialState.PRUNED), jobs)
        logger.info("%d trials, of which %d are finished.", trials, progress.done)
        with closing(run_jobs(queue(), jobs)) as ended:
            for job, failure in ended:
                storage.release(int(job.name), failed=bool(failure))
                if failure:
                    failures.append(f"{job.log}: {failure}")
                # Other processes finish trials too.
                progress.done = storage.count(TrialState.COMPLETE, TrialState.PRUNED) + len(failures) - 1
                outcome = f"FAILED: {failure}" if failure else _outcome(storage, int(job.name), setup.metric)
                progress.announce(f"trial {job.name} {outcome}")
                _write_results(storage, search, setup, method)
        with storage.lock:  # or another process's older report could replace this one
            record = _write_results(storage, search, setup, method)
            summary = "No trial is complete yet."
            if record["best"] is not None:
                summary = write_search_report(record, output, box_shapes)
                summary += f"\nThe best scales, as a config overlay: {output / 'best_scales.json'}"
    if failures:
        logger.info("%s", summary)
        heading = f"{len(failures)} of {trials} trials failed. Repeat the command to replace them."
        raise InputError(list_problems(heading, failures))
    return summary


def run_trial(search: Search, output: Path, number: int) -> None:
    """Train and score one trial. One that was begun before keeps its scales, and goes on."""
    storage, space = Storage(output), search.space
    trial = storage.trial(number, **search.strategy(number))
    scales = {
        name: tidy(trial.suggest_float(name, *ends, log=space.log)) for name, ends in space.ranges.items()
    }
    trial.set_user_attr("scales", scales)

    def prune(engine: Any) -> None:
        score = engine.state.history[-1].get(f"val_{search.metric}", math.nan)
        if math.isfinite(score):
            trial.report(score, engine.state.epoch)
            if engine.state.epoch < engine.state.max_epochs and trial.should_prune():
                trial.study.tell(trial, state=TrialState.PRUNED)
                engine.terminate()

    trained = Bundle(storage.trial_folder(number) / "bundle")
    search.recipe.train(trained, {"scales": space.per_axis(scales), "seed": search.seed}, prune)
    if storage.study().trials[number].state is TrialState.RUNNING:
        scored = evaluate(trained, "val", trained.root.with_name("val"), resamples=1000)
        scores = {name: estimate["value"] for name, estimate in scored["metrics"].items()}
        if scores[search.metric] is None:
            raise InputError(f"The validation {search.metric} is undefined.")
        trial.set_user_attr("scores", scores)
        trial.study.tell(trial, scores[search.metric])
    trained.checkpoint.unlink()


def _outcome(storage: Storage, number: int, metric: str) -> str:
    trial = storage.study().trials[number]
    scales = ", ".join(f"{name} {scale:g}" for name, scale in trial.user_attrs["scales"].items())
    if trial.state is TrialState.PRUNED:
        return f"at {scales}: stopped after epoch {trial.last_step}"
    return f"at {scales}: validation {metric} {format_cell(trial.value)}"


def _write_results(
    storage: Storage, search: Search, setup: Setup, method: Mapping[str, Any]
) -> dict[str, Any]:
    """Write search.json and best_scales.json, and return the former."""
    with storage.lock:
        study = storage.study()
        best = study.best_trial if storage.count(TrialState.COMPLETE) else None
        record = {
            **stamp("search"),
            **method,
            "overlays": [file.name for file in search.recipe.overlays],
            "settings": portable(search.recipe.changes),
            "data": Path(setup.cohort.name).name,
            "synthetic": setup.cohort.synthetic,
            "caveats": list(setup.cohort.caveats),
            "task": setup.cohort.task.kind,
            "metric": setup.metric,
            "best": best and best.number,
            "trials": [
                {"number": each.number, "state": STATES[each.state], **each.user_attrs}
                for each in study.trials
            ],
        }
        write_json(storage.folder / "search.json", record)
        if best:
            overlay = {name: setup.config[name] for name in ("encoding", "coordinates", "tied_axes")}
            scales = search.space.per_axis(best.user_attrs["scales"])
            write_json(storage.folder / "best_scales.json", overlay | {"scales": scales})
    return record
