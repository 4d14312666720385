"""`afpe-monai crossval`: each case is predicted once, by the model of the folds that it is not in."""

import logging
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from afpe_monai.analysis.bootstrap import check_resamples
from afpe_monai.analysis.decisions import Decisions
from afpe_monai.analysis.evaluation import write_evaluation
from afpe_monai.analysis.predictions import Predictions, join_predictions, read_predictions
from afpe_monai.analysis.report import check_report_folder, format_cell
from afpe_monai.analysis.subgroups import subgroups_of
from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.methods import describe_decisions, describe_recipe
from afpe_monai.bundle.settings import check_values
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.folds import Folds, held_back
from afpe_monai.data.sources.splitting import write_split
from afpe_monai.errors import InputError, list_problems
from afpe_monai.experiments import runs
from afpe_monai.experiments.ensembling import write_ensemble
from afpe_monai.experiments.processes import run_jobs
from afpe_monai.experiments.progress import Progress, resumable
from afpe_monai.experiments.recipe import DIGEST, Checker, Recipe, Setup, evaluate, portable, refuse_changes
from afpe_monai.files import atomic_path, claim, read_json, write_json
from afpe_monai.versioning import check_format, stamp

logger = logging.getLogger(__name__)

RECORD = "crossval.json"
HIDDEN = "[name in log.txt]"
ENSEMBLE = (
    "The folds' models were averaged. Any thresholds or intervals of that ensemble were set out of fold."
)


def crossval(
    recipe: Recipe,
    output: Path,
    folds: int | str | None = None,
    *,
    subgroups: Sequence[str] = (),
    seed: int = 0,
    jobs: int = 1,
    resamples: int = 1000,
) -> str:
    """Train the folds that `output` lacks, write the results and the ensemble, and return a summary."""
    check_resamples(resamples)
    check_values({"seed": seed})
    setup = Checker(recipe).check({"seed": seed})
    runs.refuse_unused(output, setup.idle, "split_seed")
    with runs.recorded_warnings() as warnings:
        by, cases = runs.plan_folds(setup.cohort, folds, setup.config["split_seed"])
    listed = [case for own in cases.values() for case in own]
    subgroups_of(listed, subgroups)
    overrides = [{"seed": seed, **runs.in_fold(by, index)} for index in range(len(cases))]
    folders = [output / "folds" / str(index) for index in range(len(cases))]
    check_report_folder(
        output, "cross-validation", RECORD, "folds", "ensemble", "predictions.csv", "metrics.json"
    )
    with claim(output, "cross-validation"), resumable():
        _open_record(output, recipe, setup, {"folds": by, "seed": seed}, cases)
        waiting = [
            row
            for row in zip(cases, overrides, folders, strict=True)
            if not runs.result_file(row[2]).is_file()
        ]
        if waiting and setup.config.get("intensity") == "auto":
            _check_one_intensity(recipe, overrides)
        _train(recipe, waiting, len(cases), setup.metric, jobs, resamples)

        members = [Bundle(folder / "bundle") for folder in folders]
        methods = _describe(members, setup, by, listed)
        cautions = [*setup.cohort.caveats, *warnings]
        options: dict[str, Any] = {"seed": seed, "resamples": resamples}
        context = {
            "bundle": recipe.bundle.name,
            "data": Path(setup.cohort.name).name,
            "overlays": [file.name for file in recipe.overlays] or None,
            "settings": portable(recipe.settings),
        }
        for name in sorted(file.parent.name for file in folders[0].glob("test/*/predictions.csv")):
            if all((folder / "test" / name).is_dir() for folder in folders):
                derived = _pool(cases, folders, f"test/{name}")
                write_evaluation(derived, output / name, context, cautions=cautions, **options)
        pooled = _pool(cases, folders, "test", setup.cohort)
        by_id = {case.id: case for case in listed}
        summary = write_evaluation(
            pooled,
            output,
            context | {"split": f"{len(cases)} folds"},
            metric=setup.metric,
            decisions=Decisions(sensitivity=setup.config.get("sensitivity")),
            subgroups=subgroups_of([by_id[name] for name in pooled.ids], subgroups),
            methods=methods,
            cautions=[*cautions, *_fold_warnings(cases, folders, setup.cohort)],
            **options,
        )
        ensemble = Bundle(output / "ensemble")
        write_ensemble(members, ensemble, pooled, f"{methods} {ENSEMBLE}")
        test = held_back(setup.cohort)
        if setup.cohort.generated_split:
            write_split(ensemble.split_file, replace(setup.cohort, splits={"train": listed, "test": test}))
        scored = _score_test(ensemble, output, setup.metric, resamples, subgroups) if test else ""
    return f"Out of fold:\n{summary}\n{scored}Ensemble: {ensemble.root}"


def _open_record(output: Path, recipe: Recipe, setup: Setup, design: Mapping[str, Any], cases: Folds) -> None:
    settings = {"bundle": recipe.bundle.name, **design, **portable(recipe.changes), DIGEST: setup.digest}
    settings |= {name: setup.config.get(name) for name in ("calibration_temperature", "sensitivity")}
    members = {name: [case.id for case in own] for name, own in cases.items()}
    data = runs.data_digest(setup.cohort, cases)
    if (path := output / RECORD).is_file() and any(map(runs.has_begun, output.glob("folds/*"))):
        earlier = check_format("crossval", read_json(path), path)
        refuse_changes(earlier["settings"], settings, where := f"The cross-validation in {output}")
        runs.refuse_other_data(earlier.get(runs.DATA), data, setup.cohort, output.glob("folds/*"), where)
        if earlier["folds"] != members:
            raise InputError(f"The cases in {output} were in other folds. Restore them, or start elsewhere.")
    write_json(path, {**stamp("crossval"), "settings": settings, runs.DATA: data, "folds": members})


def _check_one_intensity(recipe: Recipe, overrides: Sequence[Mapping[str, Any]]) -> None:
    """Each fold decides by itself, but the ensemble reads a scan only once."""
    if len(found := {str(recipe.resolve(each).build("scaling")) for each in overrides}) > 1:
        raise InputError(
            f"The folds would scale their scans differently: {', '.join(sorted(found))}. Give --intensity."
        )


def _train(
    recipe: Recipe,
    waiting: Sequence[tuple[str, Any, Path]],
    total: int,
    metric: str,
    jobs: int,
    resamples: int,
) -> None:
    logger.info("%d folds, and %d left to train.", total, len(waiting))
    progress, failures = Progress(total, total - len(waiting), jobs), []
    work = (
        runs.job_for(recipe, overrides, folder, resamples, f"fold {name}")
        for name, overrides, folder in waiting
    )
    with closing(run_jobs(work, jobs)) as ended:
        for job, failure in ended:
            if failure:
                failures.append(f"{job.log}: {failure}")
                progress.announce(f"{job.name} FAILED: {failure}")
            else:
                score = read_json(runs.result_file(job.log.parent))["metrics"][metric]["value"]
                progress.announce(f"{job.name}: {metric} {format_cell(score)}")
    if failures:
        heading = f"{len(failures)} of {total} folds failed. Repeat the command to try them again."
        raise InputError(list_problems(heading, failures))


def _pool(names: Folds, folders: Sequence[Path], part: str, cohort: Cohort | None = None) -> Predictions:
    folds = []
    for name, folder in zip(names, folders, strict=True):
        own = read_predictions(folder / part / "predictions.csv", cohort.task if cohort else None)
        folds.append(replace(own, facts={"fold": [name] * len(own.ids)}))
    return join_predictions(folds)


def _describe(members: Sequence[Bundle], setup: Setup, by: int | str, cases: Sequence[Case]) -> str:
    """The methods paragraph, from what the folds recorded."""
    cohort = setup.cohort
    data = f"{Path(cohort.name).name} in {len(members)}-fold cross-validation, each time"
    sentences = list(dict.fromkeys(describe_recipe(member, data) for member in members))
    if isinstance(by, str):
        sentences.append(f"There was one fold for each value of the column {by}.")
    else:
        targets = np.array([case.target or () for case in cases], float)
        strata = Counter(cohort.task.strata(targets) if targets.size else ())
        how = "stratified by label" if len(strata) > 1 and max(strata.values()) >= by else "not stratified"
        sentences.append(f"The folds were drawn with the seed {setup.config['split_seed']}, {how}.")
    if cohort.grouped_by:
        sentences.append(f"Folds and validation sets were split by {cohort.grouped_by}.")
    elif any(case.patient for case in cases):
        sentences.append("Cases that were known to share a patient lay in one fold.")
    else:
        sentences.append("No patient was known, so one patient's cases may lie in several folds.")
    sizes = [member.metadata[METADATA_KEY]["cases"] for member in members]
    share = sum(size["val"] for size in sizes) / sum(size["train"] + size["val"] for size in sizes)
    sentences.append(
        f"Of the training folds' cases, {share:.0%} were set aside for validation, "
        f"whose {setup.metric} chose the epoch."
    )
    sentences += dict.fromkeys(describe_decisions(member, False) for member in members)
    return " ".join(filter(None, sentences))


def _fold_warnings(folds: Folds, folders: Sequence[Path], cohort: Cohort) -> list[str]:
    """What the folds warned of in training and scoring, but for the cohort's caveats, once for all folds."""
    private, warned = _private_names(cohort), defaultdict(list)
    for name, folder in zip(folds, folders, strict=True):
        files = runs.result_file(folder), folder / "test" / "metrics.json"
        texts = [text for file in files for text in read_json(file).get("warnings", ())]
        own = [_anonymize(text, private) for text in texts if not text.startswith(cohort.caveats)]
        # Warnings about single files differ only in their numbers, so the first stands for its kind.
        kinds = {re.sub(r"[\d.]+", "", text) if HIDDEN in text else text: text for text in reversed(own)}
        for text in reversed(kinds.values()):
            warned[text].append(name)
    return [f"In fold {', '.join(names)}: {text}" for text, names in warned.items()]


def _private_names(cohort: Cohort) -> list[str]:
    """The cases' patients, ids, files and folders, the longest first. A bare number names nobody."""
    cases = [case for own in cohort.splits.values() for case in own]
    sources = (each for case in cases for each in (case.scan, *case.channels, case.mask, case.segmentation))
    paths = [each for each in sources if isinstance(each, Path)]
    names = {name for path in paths for name in (str(path), str(path.parent), path.name)}
    names |= {name for case in cases for name in (case.id, case.patient or "")}
    return sorted((name for name in names if len(name) > 1 and not name.isdigit()), key=len, reverse=True)


def _anonymize(text: str, private: Sequence[str]) -> str:
    for name in (name for name in private if name in text):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", HIDDEN, text)
    return re.sub(r"\S*[/\\][^\s:,]*[^\s:,.\d][^\s:,]*", HIDDEN, text)  # any other path


def _score_test(ensemble: Bundle, output: Path, metric: str, resamples: int, subgroups: Sequence[str]) -> str:
    scored = evaluate(
        ensemble, "test", output / "test", resamples, report=True, subgroups=list(subgroups) or None
    )
    with atomic_path(output / "test_predictions.csv") as scratch:
        shutil.copyfile(output / "test" / "predictions.csv", scratch)
    value, (low, high) = scored["metrics"][metric]["value"], scored["metrics"][metric]["ci95"]
    return (
        f"The ensemble on the {scored['cases']:,} test cases: {metric} {format_cell(value)} "
        f"({format_cell(low)} to {format_cell(high)}). Report: {output / 'test' / 'report.html'}\n"
    )
