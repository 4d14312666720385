"""`afpe-monai tune`: search the scales with Optuna, on the validation split."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import optuna
from filelock import BaseFileLock, FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from afpe_monai.analysis.report import check_report_folder, format_cell
from afpe_monai.analysis.search import read_box_shapes, write_search_report
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.settings import check_values
from afpe_monai.encodings.scales import states_lengths
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.experiments.recipe import (
    DIGEST,
    Checker,
    Recipe,
    Setup,
    evaluate,
    is_of_old_form,
    refuse_reserved,
)
from afpe_monai.experiments.runner import DATA, Job, Runner, data_digest
from afpe_monai.files import check_format, read_json, stamp, write_json, writing
from afpe_monai.networks.positions import name_axes
from afpe_monai.tasks.base import higher_is_better

PAPER_RANGE = (0.1, 2.0)
STUDY_NAME = "scales"
JOURNAL = "optuna.log"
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
class Space:
    """The name of the scale that each axis takes, tied axes sharing one, and the range of each name."""

    names: Sequence[str]
    ranges: Mapping[str, Sequence[float]]
    log: bool

    def per_axis(self, scales: Mapping[str, float]) -> list[float]:
        return [scales[name] for name in self.names]


def find_space(checker: Checker, low: Any, high: Any, log: bool) -> tuple[Space, Setup]:
    """The space between two values of `scales`, and the recipe's setup at the first."""
    ends = [default if end is None else end for end, default in zip((low, high), PAPER_RANGE, strict=True)]
    first, second = (checker.check({"scales": end}) for end in ends)
    config = first.config
    if first.scales is None or second.scales is None or config["learn_scales"]:
        raise InputError("tune searches the fixed scales of 'afpe' or 'ifpe'. Leave out what changes that.")
    if "scales" in first.unused:
        raise InputError(f"There is nothing to search: {first.unused['scales']}.")
    if config["coordinates"] == "physical" and (low is None or high is None):
        raise InputError("With physical coordinates, give a range such as --low '5 mm' --high '100 mm'.")
    if states_lengths(ends[0]) != states_lengths(ends[1]):
        raise InputError("Give --low and --high alike: both as numbers, or both as lengths.")

    axes = name_axes(len(first.scales), config["network_def"].get("axes"))
    tied = range(len(axes)) if config["encoding"] == "ifpe" else config["tied_axes"]
    if not all(axis in range(len(axes)) for axis in tied):
        raise InputError(f"tied_axes {list(tied)} must lie between 0 and {len(axes) - 1}.")
    joint = "=".join(name for axis, name in enumerate(axes) if axis in tied)
    names = [joint if axis in tied else name for axis, name in enumerate(axes)]
    ranges: dict[str, list[float]] = {}
    for name, *bounds in zip(names, first.scales, second.scales, strict=True):
        bounds = sorted(map(tidy, bounds))  # the longer of two lengths is the smaller scale
        if ranges.setdefault(name, bounds) != bounds:
            raise InputError(f"The tied axes {name} need the same range. To untie them, add --tied_axes [].")
    if all(least == most for least, most in ranges.values()):
        raise InputError("--low and --high are equal, so there is nothing to search.")
    return Space(names, ranges, log), first


def tidy(scale: float) -> float:
    """Four digits, which is finer than any score can tell apart."""
    return float(f"{scale:.4g}")


class Storage:
    """A search's Optuna study, in a folder that several processes or machines may share.

    Whoever runs a trial holds a lock on its folder. The system frees the lock of a process that dies, so an
    unfinished trial with a free lock is known to be abandoned, without heartbeats or waiting.
    """

    def __init__(self, folder: Path) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.folder = folder
        self._held: dict[int, BaseFileLock] = {}
        check_report_folder(folder, "search", JOURNAL, "trials")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            # Reentrant, and it stands in for Optuna's lock, which outlives a killed holder by 30 seconds.
            self.lock = FileLock(folder / ".lock")
            self._journal = JournalStorage(JournalFileBackend(str(folder / JOURNAL), cast(Any, self.lock)))

    def open(self, metric: str) -> optuna.Study:
        """The study, which is created if the folder has none."""
        direction = StudyDirection.MAXIMIZE if higher_is_better(metric) else StudyDirection.MINIMIZE
        with self.lock:
            return optuna.create_study(
                storage=self._journal, study_name=STUDY_NAME, direction=direction, load_if_exists=True
            )

    def study(self, **options: Any) -> optuna.Study:
        return optuna.load_study(study_name=STUDY_NAME, storage=self._journal, **options)

    def trial(self, number: int, **options: Any) -> optuna.Trial:
        study_id = self._journal.get_study_id_from_name(STUDY_NAME)
        trial_id = self._journal.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(self.study(**options), trial_id)

    def trial_folder(self, number: int) -> Path:
        return self.folder / "trials" / str(number)

    def count(self, *states: TrialState) -> int:
        """How many trials are in one of `states`, or by default have not failed."""
        states = states or (TrialState.RUNNING, TrialState.COMPLETE, TrialState.PRUNED)
        return len(self.study().get_trials(deepcopy=False, states=states))

    def claim(self, limit: int) -> int | None:
        """The number of an abandoned trial, or else of a new one if fewer than `limit` count."""
        with self.lock:
            for trial in self.study().get_trials(states=[TrialState.RUNNING]):
                if self._hold(trial.number):
                    return trial.number
            if self.count() >= limit:
                return None
            number = self.study().ask().number
            self._hold(number)
            return number

    def release(self, number: int, failed: bool) -> None:
        with self.lock:
            if failed and self.study().trials[number].state is TrialState.RUNNING:
                self.study().tell(number, state=TrialState.FAIL)
            self._held.pop(number).release()

    def close(self) -> None:
        """Leave the trials that are still held for the next process to resume."""
        for number in list(self._held):
            self.release(number, failed=False)

    def _hold(self, number: int) -> bool:
        folder = self.trial_folder(number)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder / ".lock", blocking=False)
            try:
                lock.acquire()
            except Timeout:
                return False
        self._held[number] = lock
        return True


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
    """Fill `output` up to `trials` trials, and write the best scales and a report.

    Args:
        sampler: "random", as in the paper, or "tpe" (Bergstra et al., 2011), which also prunes trials.
        low: One end of the range, written like `scales`. `high` is the other.
        log: Draw the scales' logarithms evenly.
        boxes: NIH's BBox_List_2017.csv, to plot each class's best ratio against its boxes' shape.
        jobs: How many trials go at once.

    Returns:
        A summary to print. If any trial failed, `InputError` is raised at the end instead.
    """
    if sampler not in SAMPLERS:
        raise unknown_name("sampler", sampler, SAMPLERS)
    check_values({"seed": seed})
    refuse_reserved(recipe.settings, ["scales"])
    box_shapes = read_box_shapes(boxes) if boxes else None
    space, setup = find_space(Checker(recipe), low, high, log)
    runner = Runner("search", "trials", recipe, output, jobs)
    runner.refuse_unused(setup.unused, "tied_axes")
    if boxes and list(space.ranges) != ["row", "column"]:
        raise InputError("--boxes needs a search of a row and a column scale, as chestx_afpe has.")
    search = Search(recipe, space, setup.metric, sampler, seed)
    method = {"metric": setup.metric, "sampler": sampler, "ranges": space.ranges, "log": log, "seed": seed}
    facts = {**stamp("search"), **runner.describe([setup.cohort]), **method}

    with closing(Storage(output)) as storage:
        _open_record(storage, runner, setup, method)

        def queue() -> Iterator[Job]:
            while (number := storage.claim(trials - len(runner.failures))) is not None:
                work = partial(run_trial, search, output, number)
                yield Job(f"trial {number}", work, runner.folder(number) / "log.txt")

        def on_end(job: Job, failed: bool) -> str:
            storage.release(number := int(job.log.parent.name), failed)
            _write_results(storage, space, setup, facts)
            return "" if failed else _outcome(storage, number, setup.metric)

        runner.run(queue(), trials, storage.count(TrialState.COMPLETE, TrialState.PRUNED), on_end)
        with storage.lock:  # or another process's older report could replace this one
            record = _write_results(storage, space, setup, facts)
            summary = "No trial is complete yet."
            if record["best"] is not None:
                summary = write_search_report(record, output, box_shapes)
                summary += f"\nThe best scales, as a config overlay: {output / 'best_scales.json'}"
    runner.raise_failures(trials, summary)
    return summary


def _open_record(storage: Storage, runner: Runner, setup: Setup, method: Mapping[str, Any]) -> None:
    """Begin the search, or check that it was begun with the same settings and data."""
    data, options = data_digest(setup.cohort), {**stamp("search"), **method, DIGEST: setup.digest}
    with storage.lock:
        study = storage.open(setup.metric)
        before = check_format("search", study.user_attrs.get("settings", options), runner.output / JOURNAL)
        # While all trials have failed, the setting that made them fail can be corrected.
        is_fixed = storage.count() or before["metric"] != setup.metric
        settings = runner.check_settings(before if is_fixed else None, options)
        if is_fixed:
            runner.check_data(study.user_attrs.get(DATA), data, setup.cohort, runner.begun())
        for folder in runner.begun()[:1] if is_fixed and is_of_old_form(before[DIGEST]) else ():
            own = read_json((run := Bundle(folder / "bundle")).config("train"))
            runner.recipe.check_run(run, {name: own[name] for name in ("scales", "seed")}, setup.cohort)
        study.set_user_attr("settings", settings)
        study.set_user_attr(DATA, data)


def run_trial(search: Search, output: Path, number: int) -> None:
    """Train and score one trial. One that was begun before keeps its scales, and goes on."""
    storage, space = Storage(output), search.space
    trial = storage.trial(number, **search.strategy(number))
    scales = {
        name: tidy(trial.suggest_float(name, *ends, log=space.log)) for name, ends in space.ranges.items()
    }
    trial.set_user_attr("scales", scales)

    def prune(engine: Any) -> None:
        score = engine.record.history[-1].get(f"val_{search.metric}", math.nan)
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
        return f"pruned after epoch {trial.last_step} at {scales}"
    return f"validation {metric} {format_cell(trial.value)} at {scales}"


def _write_results(storage: Storage, space: Space, setup: Setup, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Write search.json and best_scales.json, and return the former."""
    with storage.lock:
        study = storage.study()
        best = study.best_trial if storage.count(TrialState.COMPLETE) else None
        record = {
            **facts,
            "data": Path(setup.cohort.name).name,
            "task": setup.cohort.task.kind,
            "best": best and best.number,
            "trials": [
                {"number": each.number, "state": STATES[each.state], **each.user_attrs}
                for each in study.trials
            ],
        }
        write_json(storage.folder / "search.json", record)
        if best:
            overlay = {name: setup.config[name] for name in ("encoding", "coordinates", "tied_axes")}
            scales = space.per_axis(best.user_attrs["scales"])
            write_json(storage.folder / "best_scales.json", overlay | {"scales": scales})
    return record
