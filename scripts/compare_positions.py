"""The first tables of docs/results.md, over five folds. Repeat the command to go on.

    python scripts/compare_positions.py DATA OUTPUT volume|lung

DATA holds acdc/ and lung_ultrasound/. The table goes to OUTPUT/positions_SET.json, for update_results.py.
Each fold's model is scored twice: as it was trained, and on sparser slices or frames than it ever saw.
"""

import logging
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from scipy import ndimage

from afpe_monai.analysis.bootstrap import bootstrap
from afpe_monai.analysis.comparison import judge_folds
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.analysis.study import judge_study
from afpe_monai.experiments.recipe import Recipe, evaluate
from afpe_monai.experiments.runner import Job, run_jobs
from afpe_monai.experiments.study import study
from afpe_monai.files import read_json, write_json
from afpe_monai.tables import read_table, write_table
from afpe_monai.workflow import Bundle

FOLDS, RESAMPLES = 5, 200
LEFT_VENTRICLE = 3
AS_TRAINED = "as trained"
SPARSER = {"volume": "every 2nd slice", "lung": "frames 0.5 s apart"}
SPARSER_SETTINGS = {"volume": {"sampling#0#step": 2}, "lung": {"frame_rate": 8}}
SCRATCH = {
    "volume": {
        "epochs": 60,
        "batch_size": 16,
        "val_interval": 10,
        "average_epochs": 0,
        "train#augmentation": [],
    },
    "lung": {"epochs": 30, "val_interval": 6, "frames": 8},
}
BACKBONE = {"volume": {"epochs": 40, "val_interval": 8}, "lung": {"stride": 4}}
# Named before any run. Each pair is judged by itself.
PAIRS = (
    ("afpe, physical", "afpe, normalized"),
    ("afpe, physical", "spe, physical"),
    ("backbone, afpe, physical", "afpe, physical"),
    ("backbone, afpe, physical", "backbone, none"),
    ("backbone, afpe, physical", "baseline.json"),
)


def write_boxes(acdc: Path, folder: Path) -> Path:
    """Each scan, cut to the box around its heart, with the volume of its left ventricle."""
    rows = []
    for row in read_table(acdc / "segmentation.csv").rows:
        scan, labels = (nibabel.load(acdc / row[column]) for column in ("image", "segmentation"))
        spacing, values = scan.header.get_zooms(), np.asarray(labels.dataobj)
        [box] = ndimage.find_objects((values > 0).astype(int))
        cut = nibabel.Nifti1Image(np.asarray(scan.dataobj)[box], np.diag([*spacing, 1]))
        if not (path := folder / row["image"]).is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            cut.to_filename(path)
        millilitres = float(np.prod(spacing)) / 1000
        sizes = (values == LEFT_VENTRICLE).sum() * millilitres, np.prod(cut.shape) * millilitres
        rows.append((row["image"], row["patient_id"], *(round(float(size), 2) for size in sizes)))
    write_table(folder / "boxes.csv", ("image", "patient_id", "lv_ml", "box_ml"), rows)
    return folder / "boxes.csv"


def list_rows(name: str, bundle: Bundle) -> dict[str, dict[str, Any]]:
    scratch = (read_json(bundle.config("small")) if name == "lung" else {}) | SCRATCH[name]
    backbone = read_json(bundle.config("pretrained")) | BACKBONE[name]
    frames = {"none": ["normalized"], "spe": ["normalized", "physical"], "ifpe": ["normalized"]}
    frames["afpe"] = frames["spe"]
    rows = {}
    for prefix, recipe in (("", scratch), ("backbone, ", backbone)):
        for encoding, own in frames.items():
            for frame in own:
                if not prefix or encoding in ("none", "afpe") or frame == "physical":
                    label = prefix + encoding + f", {frame}" * (encoding != "none")
                    rows[label] = recipe | {"encoding": encoding, "coordinates": frame}
    stock = {key: value for key, value in scratch.items() if not key.startswith("network_def")}
    stock |= {"epochs": scratch["epochs"] // 3, "val_interval": scratch["val_interval"] // 2}
    return rows | {"baseline.json": stock | read_json(bundle.config("baseline"))}


def score_sparser(runs: list[Path], settings: dict[str, Any]) -> None:
    for run in runs:
        if not (run / "sparser/metrics.json").is_file():
            evaluate(Bundle(run / "bundle"), "test", run / "sparser", RESAMPLES, **settings)


def straight_line(manifest: Path, fold: Path) -> dict[str, Any]:
    """Fitted to the box's volume on the cases outside the fold."""
    test = read_predictions(fold / "test/predictions.csv")
    sizes = {row["image"]: (float(row["box_ml"]), float(row["lv_ml"])) for row in read_table(manifest).rows}
    line = np.polyfit(*np.transpose([sizes[name] for name in sizes.keys() - set(test.ids)]), 1)
    predicted = np.polyval(line, [[sizes[name][0]] for name in test.ids])
    estimates = bootstrap(replace(test, predicted=predicted), resamples=RESAMPLES)
    return {metric: estimate.to_json() for metric, estimate in estimates.items()}


def main(data: Path, output: Path, name: str) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    bundle = Bundle.find("organ3d_afpe" if name == "volume" else "echonet_afpe")
    settings: dict[str, Any] = {
        "manifest": data / "lung_ultrasound/videos.csv",
        "frame_rate": None,
        "spacing": 1,
    }
    if name == "volume":
        manifest = write_boxes(data / "acdc", output / "boxes")
        settings = {"manifest": manifest, "targets": "lv_ml", "intensity": "percentile"}
    folder = output / name
    study(
        Recipe(bundle, [], settings),
        folder,
        list_rows(name, bundle),
        seeds=[0],
        resamples=RESAMPLES,
        folds=FOLDS,
    )

    record = read_json(folder / "study.json")
    work = partial(score_sparser, [folder / "runs" / run for run in record["runs"]], SPARSER_SETTINGS[name])
    for job, failure in run_jobs([Job("sparser", work, folder / "sparser.txt")], 1):
        if failure:
            sys.exit(f"{job.log}: {failure}")
    rows = {}
    for run, row in record["runs"].items():
        sparser = read_json(folder / "runs" / run / "sparser/metrics.json")["metrics"]
        rows[run] = row | {"dataset": AS_TRAINED}
        kept = {"metrics": {metric: sparser[metric] for metric in row["metrics"]}, "same_as": run}
        rows[f"{run}_sparser"] = row | {"dataset": SPARSER[name]} | kept
        if name == "volume" and row["variant"] == "none":
            line = {"variant": "straight line", "metrics": straight_line(manifest, folder / "runs" / run)}
            rows[f"line_{run}"] = rows[run] | line | {"same_as": run}
    record |= {"runs": rows, "variants": {row["variant"]: {} for row in rows.values()}}
    record["verdicts"] = judge_study(record, folder)
    for condition in (AS_TRAINED, SPARSER[name]):
        own = [row for row in rows.values() if row["dataset"] == condition]
        for pair in PAIRS:
            scores = {
                each: [r["metrics"][record["metric"]]["value"] for r in own if r["variant"] == each]
                for each in pair
            }
            record["verdicts"].append(
                {"condition": condition, **judge_folds(scores, record["metric"])._asdict()}
            )
    write_json(output / f"positions_{name}.json", record)
    print("\n".join(f"{verdict['condition']}: {verdict['sentence']}" for verdict in record["verdicts"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
