"""The backbone's tables in docs/results.md. Repeat the command to go on with it.

    python scripts/compare_pretrained.py DATA OUTPUT [--rows afpe,none,probe,baseline] [--sets organs,lung]

DATA holds medmnist/organmnist3d.npz, lung_ultrasound/videos.csv and nih/. Each table goes to
OUTPUT/pretrained_SET.json, for scripts/update_results.py. `probe` needs the runs of `afpe`.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

from afpe_monai import Predictor, cli
from afpe_monai.analysis.bootstrap import bootstrap
from afpe_monai.analysis.predictions import Predictions, join_predictions, read_predictions, score
from afpe_monai.bundle.config import resolve
from afpe_monai.bundle.folder import Bundle
from afpe_monai.data import collate
from afpe_monai.data.features import with_cached_features
from afpe_monai.files import read_json, stamp, write_json
from afpe_monai.tables import read_table, write_table
from afpe_monai.tasks import Multiclass
from afpe_monai.workflow.datasets import prepare

FOLDS = 5
INVERSE_PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)
BUNDLES = {"organs": "organ3d_afpe", "lung": "echonet_afpe", "nih": "chestx_afpe"}
ROWS = {
    "afpe": "pretrained.json",
    "none": "without an encoding",
    "probe": "linear probe",
    "baseline": "baseline.json",
}
# Far shorter than the bundles' own recipes, so that one CPU core does them in minutes.
BASELINES = {
    "organs": "--overlay baseline --epochs 15 --val_interval 3 --average_epochs 1 --max_slice_step 1",
    "lung": "--overlay small,baseline --epochs 10 --val_interval 2 --frames 8 --stride 8",
    "nih": "--overlay small,baseline --epochs 4 --val_interval 1 --image_size 56",
}


def write_folds(videos: Path, folder: Path) -> list[Path]:
    """Each patient is tested once. A fifth of the other patients are that fold's validation."""
    columns = ["image", "patient_id", "label"]
    rows = [[row[name] for name in columns] for row in read_table(videos, columns).rows]
    images, patients, labels = np.array(rows).T
    paths = [str(videos.absolute().parent / image) for image in images]
    manifests = [folder / f"fold{fold}.csv" for fold in range(FOLDS)]
    splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=0)
    for fold, (rest, test) in enumerate(splitter.split(images, labels, patients)):
        _, val = next(splitter.split(rest, labels[rest], patients[rest]))
        split = np.full(len(rows), "train")
        split[test], split[rest[val]] = "test", "val"
        listed = zip(paths, patients, labels, split, strict=True)
        write_table(manifests[fold], [*columns, "split"], listed)
    return manifests


def probe(trained: Bundle) -> Predictions:
    """Logistic regression on each case's mean token, with the penalty that is best on validation."""
    config = prepare(resolve(trained, stage="evaluation"))
    cohort = config.objects["cohort"]
    dataset = with_cached_features(config.build("validate#dataset"), Predictor(config).network)
    features, truths = {}, {}
    for split, cases in cohort.splits.items():
        own = dataset.with_cases(cases)
        tokens = (collate([own[index]])["image"].transpose(0, 1).flatten(1) for index in range(len(own)))
        features[split] = np.array([each.mean(dim=1).numpy() for each in tokens])
        ids, groups, true = (
            [case.id for case in cases],
            [case.patient or "" for case in cases],
            own.labels().numpy(),
        )
        truths[split] = Predictions(
            cohort.task, ids, np.zeros_like(true), true, groups, unlearned=trained.unlearned
        )
    scaler, targets = StandardScaler().fit(features["train"]), truths["train"].true
    features = {split: scaler.transform(values) for split, values in features.items()}

    def fit(inverse_penalty: float) -> dict[str, Predictions]:
        model = LogisticRegression(C=inverse_penalty, max_iter=300)
        predicted = {split: np.zeros_like(truths[split].true) for split in ("val", "test")}
        is_exclusive = isinstance(cohort.task, Multiclass)
        for column in [slice(None)] if is_exclusive else np.flatnonzero(np.nansum(targets, axis=0)):
            model.fit(features["train"], targets.argmax(axis=1) if is_exclusive else targets[:, column])
            for split, values in predicted.items():
                values[:, column] = model.predict_proba(features[split])[:, column if is_exclusive else 1]
        return {split: replace(truths[split], predicted=values) for split, values in predicted.items()}

    metric = cohort.task.choose_metric(None)
    return max(map(fit, INVERSE_PENALTIES), key=lambda each: score(each["val"])[metric])["test"]


def data_options(name: str, data: Path, output: Path) -> list[list[object]]:
    """The options that name a data set, or each of its folds."""
    if name == "lung":
        return [
            ["--manifest", file] for file in write_folds(data / "lung_ultrasound/videos.csv", output / name)
        ]
    return [
        ["--dataset_dir", data / "medmnist", "--anisotropy", 4]
        if name == "organs"
        else ["--dataset_dir", data / name]
    ]


def write_results(folder: Path, parts: int, path: Path) -> None:
    """Score each run that has all its `parts`, with the folds' test predictions pooled."""
    files = defaultdict(list)
    for row in ROWS:
        for file in sorted(folder.glob(f"*/{row}/runs/*/test/predictions.csv")):
            files[row, int(file.parents[1].name.rpartition("seed")[2])].append(file)
    runs = {}
    for (row, seed), own in files.items():
        if len(own) < parts:
            continue
        pooled = join_predictions(list(map(read_predictions, own)))
        estimates, records = bootstrap(pooled), [file.parents[1] / "result.json" for file in own]
        runs[f"{row}_seed{seed}"] = {
            "variant": ROWS[row],
            "dataset": None,
            "anisotropy": None,
            "seed": seed,
            "cases": len(pooled.ids),
            "cpu_seconds": sum(read_json(file)["cpu_seconds"] for file in records if file.is_file()),
            "metrics": {name: estimates[name].to_json() for name in pooled.task.headline},
        }
    variants = {run["variant"]: {} for run in runs.values()}
    write_json(
        path, {**stamp("study"), "metric": "auroc", "synthetic": False, "variants": variants, "runs": runs}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rows", default=",".join(ROWS))
    parser.add_argument("--sets", default=",".join(BUNDLES))
    parser.add_argument("--seeds", default="0,1,2")
    asked = parser.parse_args()
    for row in asked.rows.split(","):
        for name in asked.sets.split(","):
            parts = data_options(name, asked.data, asked.output)
            for part, options in enumerate(parts):
                folder = asked.output / name / str(part)
                if row == "probe":
                    trained = Bundle(folder / "afpe/runs/afpe_seed0/bundle")
                    probe(trained).write(folder / "probe/runs/seed0/test/predictions.csv")
                    continue
                recipe = BASELINES[name] if row == "baseline" else f"--overlay pretrained --encodings {row}"
                study = ["study", BUNDLES[name], *recipe.split(), *options, "--seeds", asked.seeds]
                cli.main([*map(str, study), "--output", str(folder / row), "--resamples", "100"])
            write_results(asked.output / name, len(parts), asked.output / f"pretrained_{name}.json")


if __name__ == "__main__":
    main()
