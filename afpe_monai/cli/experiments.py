"""Commands that plan, run and compare experiments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fire.parser import DefaultParseValue

from afpe_monai.cli.arguments import command, words
from afpe_monai.errors import missing_extra
from afpe_monai.terminal import typed_names


@command("plan")
def plan(bundle: str | None = None, *, output: Path = Path("plan.json"), **settings: str) -> None:
    """Measure a data set, write a recipe for it, and print the command that trains it.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder. By default the one for such scans.
        output: The config overlay to write.
        settings: The data, as --dataset_dir or --manifest, and any other setting of the bundle.
    """
    from afpe_monai.experiments import plan as planning

    print(planning.plan(bundle, output, **_parse(settings)))


@command("study")
def study(
    bundle: str,
    *,
    output: Path = Path("study"),
    encodings: str = "",
    temperatures: str = "",
    ifpe_scales: str = "",
    variants: str = "",
    datasets: str = "",
    anisotropies: str = "",
    seeds: str | None = None,
    folds: str = "",
    overlay: str = "",
    jobs: int = 1,
    resamples: int = 1000,
    **settings: str,
) -> None:
    """Train and test encodings × anisotropies × seeds. Repeat the command to go on with a study.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        output: The folder for the runs, study.json and the report.
        encodings: As in spe,ifpe,afpe. All six, if no option names a row of the table.
        temperatures: Gives SPE a row for each, as in 100,10000.
        ifpe_scales: Gives IFPE a row for each, as in 0.5,1.
        variants: Further rows: overlays such as baseline, or a JSON file that maps names to settings.
        datasets: Repeats the study on each of these, as in adrenalmnist3d,vesselmnist3d.
        anisotropies: Repeats the study at each of these slice steps, as in 1,4,7.
        seeds: One run for each. By default 0,1,2, or with folds 0.
        folds: Test every row on the same folds, as for crossval, and not on the test split.
        overlay: Config overlays, in order: files, or names in the bundle such as paper.
        jobs: How many runs go at once.
        resamples: The number of bootstrap resamples of each run's test cases.
        settings: Any setting of the bundle, such as --dataset_dir or --epochs.
    """
    from afpe_monai.bundle.resolve import find_overlay
    from afpe_monai.bundle.settings import check_as
    from afpe_monai.experiments import study as studies
    from afpe_monai.experiments.grid import list_variants
    from afpe_monai.experiments.recipe import Recipe

    check_as("count", jobs=jobs)
    recipe = Recipe.find(bundle, words(overlay), _parse(settings))
    files = [
        find_overlay(recipe.bundle, name)
        for name in ([variants] if Path(variants).is_file() else words(variants))
    ]
    rows = list_variants(recipe, words(encodings), _numbers(temperatures), _numbers(ifpe_scales), files)
    summary = studies.study(
        recipe,
        output,
        rows,
        datasets=words(datasets),
        anisotropies=_numbers(anisotropies),
        seeds=([0] if folds else [0, 1, 2]) if seeds is None else _numbers(seeds) or [0],
        folds=_folds(folds) if folds else None,
        jobs=jobs,
        resamples=resamples,
    )
    print(summary)


@command("crossval")
def crossval(
    bundle: str,
    *,
    output: Path = Path("crossval"),
    folds: str = "5",
    subgroups: str = "",
    overlay: str = "",
    seed: int = 0,
    jobs: int = 1,
    resamples: int = 1000,
    **settings: str,
) -> None:
    """Cross-validate by patient, and join the folds' models into an ensemble. Repeat the command to go on.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        output: The folder for the folds, the predictions, the report and the ensemble.
        folds: Their number, or a column of the manifest with a fold for each value, such as site.
        subgroups: Columns of the manifest to give the main metric by, as in site,sex.
        overlay: Config overlays, in order: files, or names in the bundle such as pretrained.
        seed: Seeds the training and the bootstrap. --split_seed seeds the folds.
        jobs: How many folds train at once.
        resamples: The number of bootstrap resamples.
        settings: Any setting of the bundle, such as --manifest or --epochs.
    """
    from afpe_monai.bundle.settings import check_as
    from afpe_monai.experiments import crossval as folding
    from afpe_monai.experiments.recipe import Recipe

    check_as("count", jobs=jobs)
    recipe = Recipe.find(bundle, words(overlay), _parse(settings))
    options: dict[str, Any] = {
        "subgroups": words(subgroups),
        "seed": seed,
        "jobs": jobs,
        "resamples": resamples,
    }
    print(folding.crossval(recipe, output, _folds(folds), **options))


@command("tune")
def tune(
    bundle: str,
    *,
    output: Path = Path("search"),
    trials: int = 50,
    sampler: str = "random",
    low: Any = None,
    high: Any = None,
    log: bool = False,
    seed: int = 0,
    boxes: Path | None = None,
    overlay: str = "",
    jobs: int = 1,
    **settings: str,
) -> None:
    """Search the scales on the validation split. Repeat the command to go on, or to join from elsewhere.

    Args:
        bundle: A shipped bundle's name, or a bundle's folder.
        output: The folder for the trials, the storage, best_scales.json and the report.
        trials: How many trials the search should hold in all.
        sampler: random, as in the paper, or tpe, which also stops poor trials early.
        low: One end of the range, written like scales: 0.1 by default, [0.1,0.1,0.5] or '5 mm'.
        high: The other end: 2 by default.
        log: Draw the scales' logarithms evenly, instead of the scales.
        seed: Seeds the draws, and the training of every trial.
        boxes: NIH's BBox_List_2017.csv, to plot each class's best ratio against its boxes' shape.
        overlay: Config overlays, in order: files, or names in the bundle such as paper.
        jobs: How many trials go at once.
        settings: Any setting of the bundle. Axes in --tied_axes share one scale.
    """
    from afpe_monai.bundle.settings import check_as
    from afpe_monai.experiments.recipe import Recipe

    try:
        from afpe_monai.experiments import tune as tuning
    except ModuleNotFoundError as error:
        raise missing_extra("Optuna", "tune") from error
    check_as("count", trials=trials, jobs=jobs)
    summary = tuning.tune(
        Recipe.find(bundle, words(overlay), _parse(settings)),
        output,
        trials=trials,
        sampler=sampler,
        low=low,
        high=high,
        log=log,
        seed=seed,
        boxes=boxes,
        jobs=jobs,
    )
    print(summary)


@command("compare")
def compare(
    *files: str,
    metric: str | None = None,
    output: Path = Path("comparison"),
    test: str = "paired",
    resamples: int = 1000,
    seed: int = 0,
) -> None:
    """Compare runs on the same cases, with intervals and corrected p-values.

    Args:
        files: Each run's predictions.csv.
        metric: Such as auroc, auprc or r2. By default the task's usual one.
        output: The folder for comparison.json and the report.
        test: paired, or paper for the paper's t-test, which overstates significance.
        resamples: The number of bootstrap resamples.
        seed: Seeds the resamples.
    """
    from afpe_monai.analysis import comparison
    from afpe_monai.bundle.settings import check_values

    check_values({"resamples": resamples, "seed": seed})
    print(comparison.compare(files, output, metric=metric, test=test, resamples=resamples, seed=seed))


def _parse(settings: Mapping[str, str]) -> dict[str, Any]:
    """Read values as `python -m monai.bundle` does, but leave paths and names as they were typed."""
    from afpe_monai.bundle.settings import COLUMNS
    from afpe_monai.experiments.recipe import PATH_SETTINGS

    readers: dict[str, Any] = dict.fromkeys(PATH_SETTINGS, str) | dict.fromkeys(
        (*COLUMNS, "key_metric"), typed_names
    )
    return {name: readers.get(name, DefaultParseValue)(text) for name, text in settings.items()}


def _folds(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _numbers(text: str) -> list[Any]:
    return [DefaultParseValue(word) for word in words(text)]
