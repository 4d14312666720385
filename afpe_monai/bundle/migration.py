"""Between the configs that release 0.1.0 stored and today's.

Every config is upgraded as it is read. Whether a stored run, study or search may go on is judged on the
form of 0.1.0, so that repeating its command with today's bundles works.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from monai.bundle import ConfigParser

from afpe_monai.bundle.references import as_json, referred_to
from afpe_monai.bundle.settings import SETTINGS, settings_with

NEW_SETTINGS = {name: SETTINGS[name]["x-before-0.2.0"] for name in settings_with("x-before-0.2.0")}
_SIZES = [f"$@grid_size[{axis}]" for axis in range(3)]
_DATA_SETS = ("afpe_monai.data.CachedCases", "afpe_monai.data.cached_features")
# An item's id, its value in 0.1.0, and its value now.
_REWRITTEN: tuple[tuple[str, Any, Any], ...] = (
    ("network", "$@network_def.to(@device)", "$afpe_monai.workflow.adapt(@network_def).to(@device)"),
    ("train#trainer#loss_function", "@loss", "$afpe_monai.workflow.TaskLoss(@cohort.task, @loss)"),
    (
        "training#3",
        "$@output.train(@train#trainer.run, @train#dataset)",
        "$@output.train(@train#trainer.run, @train#dataset, @train#setup)",
    ),
    (
        "network_def#img_size",
        "$[@image_size, @image_size, -(-@image_size // @anisotropy)]",
        "$[*@grid_size[:2], -(-@grid_size[2] // @anisotropy)]",
    ),
    ("network_def#img_size", ["@frames", "@image_size", "@image_size"], ["@frames", *_SIZES[:2]]),
    ("reading#3#size", ["@image_size"] * 3, _SIZES),
    ("reading#1#size", [None, "@image_size", "@image_size"], [None, *_SIZES[:2]]),
    (
        "reading#1#size",
        "$[@image_size + @image_size // 14 * 2] * 2",
        "$[n + n // 14 * 2 for n in @grid_size]",
    ),
)


def upgrade(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` with all that it lacks of today's form. It computes what it did before."""
    parser = ConfigParser(copy.deepcopy(dict(config)))
    for item, old, new in _REWRITTEN:
        if as_json(parser.get(item)) == old:
            parser[item] = copy.copy(new)
    upgraded = parser.get()
    for part, name, value in _additions(upgraded):
        part.setdefault(name, value)
    needed = referred_to(upgraded)
    return upgraded | {
        name: value for name, value in NEW_SETTINGS.items() if name in needed and name not in config
    }


def in_first_form(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` as JSON, with its parts as release 0.1.0 had them. It keeps the `NEW_SETTINGS`."""
    parser = ConfigParser(as_json(upgrade(config)))
    for part, name, value in list(_additions(parser.get())):
        if part.get(name, ...) == value:
            del part[name]
    for item, old, new in _REWRITTEN:
        if parser.get(item) == new:
            parser[item] = copy.copy(old)
    return parser.get()


def _additions(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each key that is new, with the part of `config` that holds it, and its value."""
    trains = "train" in config
    if isinstance(config.get("train"), dict):
        yield config["train"], "setup", []
    for section in ("train", "validate"):
        dataset = config[section].get("dataset") if isinstance(config.get(section), dict) else None
        if isinstance(dataset, dict) and dataset.get("_target_") in _DATA_SETS:
            yield dataset, "data", f"@{section}#dataset#cases"
    if any(step["_target_"].endswith("MeasureFeretd") for step in _components(config.get("reading"))):
        check = {
            "_target_": "afpe_monai.data.transforms.WarnOfUnfamiliarShaped",
            "known": "$@bundle.target_range",
        }
        yield config, "range_check", check
    for part in list(_components(config)):
        for name, value in _new_arguments(part, config).items():
            yield part, name, value
    needed = referred_to(config)
    if "scaling" in needed:
        yield (
            config,
            "scaling",
            "$afpe_monai.data.choose_intensity(@intensity, @cohort)" if trains else "@intensity",
        )
    if "grid_size" in needed:
        axes = 3 if "anisotropy" in config else 2
        yield config, "grid_size", f"$afpe_monai.workflow.per_axis('image_size', @image_size, {axes})"


def _new_arguments(part: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    trains, evaluates = "train" in config, "evaluation" in config
    match str(part["_target_"]).rpartition(".")[2]:
        case "AFPEViT":
            return {"in_channels": "@num_channels"}
        case "LoadScand" if not trains and part.get("kind") != "mask":
            return {"num_channels": "@num_channels"}
        case "WindowVolumed":
            return {"intensity": "@scaling"}
        case "load_cohort":
            labels = ("channels", "task", "blank", "uncertain") if "targets" in part else ()
            split = {"split_file": "$afpe_monai.workflow.saved_split(@output_dir, @resume)"}
            return {name: f"@{name}" for name in labels} | split
        case "TrainingRun" if "segmentation" not in config:
            scales = any(
                step["_target_"].endswith("WindowVolumed") for step in _components(config.get("reading"))
            )
            return ({"decided": {"intensity": "@scaling"}} if scales else {}) | {
                "sensitivity": "@sensitivity"
            }
        case "EvaluationWriter":
            return {"subgroups": "@subgroups"}
        case "ToPredictiond":
            return {"temperature": "@calibration_temperature"}
        case "TaskLoss" if part is config.get("loss") and "targets" in config:
            return {"class_weights": "@class_weights", "cohort": "@cohort"}
        case "fit_to_data":
            return {"run": "@output"}
        case "CollectPredictions" if trains and not evaluates:
            return {"unlearned": "$@cohort.unlearned"}
        case "CollectPredictions":
            decisions = "$afpe_monai.workflow.read_decisions(@bundle, @calibration_temperature, @sensitivity)"
            return {"unlearned": "$@bundle.unlearned", "decisions": decisions}
    return {}


def _components(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and "_target_" in value:
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _components(item)
