"""Converting the configs of releases 0.1.0 and 0.2.0, which held all their wiring, as they are opened.

Settings, the network, the transforms and the user's own items carry over. The wiring is dropped, since
Python now does the same. `released_wiring.json` lists what it was, so that an edit is never lost in silence.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afpe_monai.bundle.syntax import as_json, referred_to
from afpe_monai.errors import InputError, list_problems
from afpe_monai.files import read_json

if TYPE_CHECKING:
    from monai.bundle import ConfigParser

_HERE = Path(__file__).parent
_WIRING = (
    *(
        "bundle",
        "cohort",
        "network",
        "schedule",
        "average",
        "output",
        "train",
        "validate",
        "cases",
        "loading",
    ),
    *("preprocessing", "dataloader", "postprocessing", "collector", "evaluator", "range_check", "reader"),
    *("scaling", "resolution", "dims", "segmentation", "training", "evaluation", "inference"),
)
# What a loss of None stood for.
_SEGMENTATION_LOSS = {
    "_target_": "DiceCELoss",
    "include_background": False,
    "to_onehot_y": True,
    "softmax": True,
    "batch": True,
}
# What a setting that an old config lacks must be, for it to compute what it did.
_AS_BEFORE = {"colour": False, "slice_axis": None}
_AS_IN_0_1_0 = {"intensity": "by_file", "window": [-160, 240], "calibration_temperature": 1}
_RENAMED = {
    "@scaling": "@intensity",
    "@resolution": "@pixel_size",
    "@dims": "@spatial_dims",
    "@train#cut_size": "@cut_size",
    "transforms.FitSized": "transforms.Resized",
    "transforms.Standardized": "transforms.NormalizeIntensityd",
    "transforms.RandBatchToned": "transforms.RandBatchAdjustContrastd",
    "join_processes()": "join_processes(@device)",
}
_SIDES = [f"$@grid_size[{axis}]" for axis in range(3)]
_THINNED = "$afpe_monai.workflow.thinned_size(@image_size, @anisotropy)"
_REWRITTEN: tuple[tuple[Any, Any], ...] = (
    ("$[@image_size, @image_size, -(-@image_size // @anisotropy)]", _THINNED),
    ("$[*@grid_size[:2], -(-@grid_size[2] // @anisotropy)]", _THINNED),
    (["@image_size"] * 3, "@image_size"),
    (_SIDES, "@image_size"),
    (["@frames", "@image_size", "@image_size"], "$[@frames, *@grid_size]"),
    (["@frames", *_SIDES[:2]], "$[@frames, *@grid_size]"),
    ([None, "@image_size", "@image_size"], "$[None, *@grid_size]"),
    ([None, *_SIDES[:2]], "$[None, *@grid_size]"),
    ("$[@image_size + @image_size // 14 * 2] * 2", "$[n + n // 14 * 2 for n in @grid_size]"),
    ("$'cuda' if torch.cuda.is_available() else 'cpu'", "auto"),
    ("$@output_dir / 'segmentations'", "auto"),
    # The task's own loss.
    (
        {
            "_target_": "DiceCELoss",
            "include_background": False,
            "to_onehot_y": True,
            "softmax": True,
            "batch": True,
        },
        None,
    ),
)
_OWN_HANDLERS = ("afpe_monai.workflow.", "ValidationHandler", "@validate#collector", "@collector")
_TRAINER_OPTIONS = ("decollate", "compile", "compile_kwargs", "amp", "max_epochs")


def convert(config: Mapping[str, Any], source: Path, strict: bool = True) -> dict[str, Any]:
    """`config` in today's form. Unless `strict`, edits to its wiring are dropped."""
    if not isinstance(config.get("bundle"), dict):
        return dict(config)
    converted, wiring = separate(config)
    released = read_json(_HERE / "released_wiring.json")
    edited = [item for item, value in wiring if value not in released.get(item, ())]
    if strict and edited:
        raise InputError(
            list_problems(
                f"{source} is of an earlier release, and these entries were edited. They now live in "
                f"Python, so restore them, or "
                f"train a shipped bundle with --finetune_from {source.parents[1]}:",
                edited,
            )
        )
    return converted


def separate(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
    """An old config in today's form, and each entry of its wiring that has no place there."""
    from monai.bundle import ConfigParser  # late, since `afpe-monai list` needs no MONAI

    paths = {name: value for name, value in config.items() if isinstance(value, Path)}
    old = ConfigParser(as_json(config))
    is_training = "train" in old
    new = _take_reading(old) | (_take_training(old) if is_training else _take_inference(old))
    items = old.get()
    if "grid_size" not in items and "anisotropy" not in items:
        new["grid_size"] = "$afpe_monai.workflow.per_axis('image_size', @image_size, 2)"
    wiring = [leaf for name in _WIRING if name in items for leaf in _leaves(name, items.pop(name))]
    items = _rewritten(items | {name: value for name, value in new.items() if name not in items})
    before = _AS_BEFORE | _AS_IN_0_1_0 | ({"axes": "LPS"} if is_training else {})
    items |= {name: value for name, value in before.items() if name not in items}
    if isinstance(network := items["network_def"], dict) and network.get("_target_") == "AFPEViT":
        network.setdefault("in_channels", "@num_channels")
        items.setdefault("num_channels", 1)
    if is_training and "ToStackd" in str(items["reading"]) and not items.get("loss"):
        items["loss"] = dict(_SEGMENTATION_LOSS)
    if "grid_size" not in referred_to(items):
        items.pop("grid_size", None)
    for name in ("postprocessing_limits", "readout"):
        if not items.get(name):
            items.pop(name, None)
    return items | paths, wiring


def _take(config: "ConfigParser", item: str, default: Any = None) -> Any:
    """Remove an item, and return its value."""
    parent, _, name = item.rpartition("#")
    holder = config.get(parent)
    return holder.pop(name, default) if isinstance(holder, dict) else default


def _take_reading(old: "ConfigParser") -> dict[str, Any]:
    """Loading and scaling have left the list `reading`."""
    kind = _take(old, "cohort#kind") or _take(old, "cases#kind")
    if _take(old, "scan_kind"):
        kind = "volume" if old["spatial_dims"] == 3 else "image"
    new, own = {"scan_kind": kind}, {}
    steps: list[Any] = []
    for step in old["reading"]:
        name = step["_target_"].rpartition(".")[2] if isinstance(step, dict) else ""
        if name in ("LoadScand", "WindowVolumed"):
            own[name] = step | {"after": [each["_target_"] for each in steps if isinstance(each, dict)]}
            continue
        if name == "FitSized" and "enlarge" in step and "enlarge" not in old:
            new["enlarge"] = step["enlarge"]
        steps.append(step | {"enlarge": "@enlarge"} if name == "FitSized" and "enlarge" in step else step)
    old.update({"reading": steps, "reader": own})
    return new


def _take_training(old: "ConfigParser") -> dict[str, Any]:
    new = read_json(_HERE / "templates" / "train.json")
    for item in ("sampling", "augmentation"):
        new["train"][item] = _take(old, f"train#{item}")
    new["train"]["setup"] = [s for s in _take(old, "train#setup", []) if "standardize_features" not in str(s)]
    for section in ("train", "validate"):
        new[section]["handlers"] = _users_handlers(old, f"{section}#handlers")
    new["validate"]["inferer"] = _take(old, "validate#inferer")
    options = {name: _take(old, f"train#trainer#{name}") for name in _TRAINER_OPTIONS}
    new["train"]["trainer"] |= {name: value for name, value in options.items() if value}
    warmup = _take(old, "schedule#warmup_epochs")
    share = re.fullmatch(r"\$(0\.\d+) \* @epochs", str(warmup))
    new |= {"warmup": float(share[1]) if share else warmup, "decay": _take(old, "schedule#decay")}
    new |= {"match_targets": _take(old, "network#match_targets", True), "fold": _take(old, "cohort#fold")}
    if cut_size := _take(old, "train#cut_size"):
        new["cut_size"] = cut_size
    if "workflow.parameter_groups(" in str(old.get("optimizer#params")):
        _take(old, "optimizer#params")
    for name, reference in (("lr", "@learning_rate"), ("weight_decay", "@weight_decay")):
        if old.get(f"optimizer#{name}") == reference:
            _take(old, f"optimizer#{name}")
    if str(old.get("loss#_target_")).endswith("TaskLoss"):
        old["loss"] = old.get("loss#loss")
    if "evaluation" in old:
        new["evaluation"] = read_json(_HERE / "templates" / "evaluate.json")["evaluation"]
    return new


def _take_inference(old: "ConfigParser") -> dict[str, Any]:
    old["loading"] = _take(old, "dataset")  # In a training config that name is a setting.
    handlers = _users_handlers(old, "handlers")
    return read_json(_HERE / "templates" / "inference.json") | {"handlers": handlers}


def _users_handlers(old: "ConfigParser", item: str) -> list[Any]:
    names = (
        (each, each.get("_target_", "") if isinstance(each, dict) else each) for each in _take(old, item, [])
    )
    return [handler for handler, name in names if not name.startswith(_OWN_HANDLERS)]


def _rewritten(value: Any) -> Any:
    for before, now in _REWRITTEN:
        if value == before:
            return now
    if isinstance(value, dict):
        return {name: _rewritten(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_rewritten, value))
    for before, now in _RENAMED.items() if isinstance(value, str) else ():
        value = re.sub(re.escape(before) + r"(?!\w)", now, value)
    return value


def _leaves(item: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _leaves(f"{item}#{name}", part)
    else:
        yield item, value
