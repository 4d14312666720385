"""A bundle's other configs follow from its train.json, in a trained bundle as in a shipped one."""

import copy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.metadata import model_card
from afpe_monai.bundle.migration import upgrade
from afpe_monai.bundle.references import as_json, is_computed, reachable, referred_to
from afpe_monai.bundle.settings import SETTINGS, settings_with
from afpe_monai.data.scans import scan_type
from afpe_monai.files import atomic_path, read_json, write_json, write_text

TEMPLATES = Path(__file__).with_name("templates")
# What inference.json takes from train.json, with all that these refer to.
SHARED_PARTS = ("network_def", "reading", "range_check", "sampling", "postprocessing_limits")
# The settings that metrics.json records, where the network or its input depends on them.
RECORDED_SETTINGS = ("encoding", "coordinates", "anisotropy", "stride", "clips")


def derive_configs(name: str, train: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The content of inference.json, evaluate.json and multi_gpu_train.json, by the file's stem."""
    inference = inference_config(name, train)
    evaluate: dict[str, Any] = _template("evaluate", train) | {"output_dir": f"runs/{name}_evaluation"}
    evaluate["output"]["settings"] = {each: f"@{each}" for each in RECORDED_SETTINGS if each in inference}
    parallel = read_json(TEMPLATES / "multi_gpu_train.json")
    return {"inference": inference, "evaluate": evaluate, "multi_gpu_train": parallel}


def inference_config(name: str, train: Mapping[str, Any]) -> dict[str, Any]:
    """A config with the network, preprocessing and inferer of `train`, which needs no labelled data."""
    template, train = _template("inference", train), upgrade(train)
    template |= {"imports": train["imports"], "output_dir": f"runs/{name}_inference"}
    template["cases"]["kind"] = train["cohort"].get("kind", "@scan_kind")
    if segments(train) or not scan_type(train["cohort"]["kind"]).takes_mask:
        del template["mask"], template["cases"]["mask"]
    if "range_check" in train:
        template["preprocessing"]["transforms"] = "$[*@reading, @range_check, *@sampling]"
    # What the data decided is now stated. Weights that state no scaling were trained on windowed CT.
    decided = train.get("output", {}).get("decided", {})
    train |= {
        item[1:]: f"@{name}" for name, item in decided.items() if is_computed(item) and item[1:] != name
    }
    if train.get("intensity") == "auto":
        train["intensity"] = "by_file"
    if train.get("calibration_temperature") == "auto":  # until the run has fitted it
        train["calibration_temperature"] = 1
    if not {"train", "validate", "cohort"} & set(reachable(train, referred_to(train["validate"]["inferer"]))):
        template["inferer"] = train["validate"]["inferer"]

    shared = {key: value for key, value in train.items() if key not in template}
    shared |= {"inferer": template["inferer"]}
    roots = [*SHARED_PARTS, "inferer", *referred_to(template)]
    parser = ConfigParser(copy.deepcopy(train))
    for key in reachable(shared, roots):
        # A computed setting is frozen, or an override such as `anisotropy` could change the network.
        is_free = not set(referred_to(shared[key])) <= set(settings_with("x-weights"))
        if key in SETTINGS and is_computed(shared[key]) and is_free:
            shared[key] = as_json(parser.get_parsed_content(key))
    needed = reachable(shared, [*roots, "channels"])
    head = list(template)[: list(template).index("bundle")]
    taken = {key: value for key, value in shared.items() if key in needed and key != "inferer"}
    return upgrade({key: template[key] for key in head} | taken | template)


def segments(config: Mapping[str, Any]) -> bool:
    return "segmentation" in config


def _template(stem: str, train: Mapping[str, Any]) -> dict[str, Any]:
    changes = read_json(TEMPLATES / "segmentation.json")[stem] if segments(train) else {}
    return read_json(TEMPLATES / f"{stem}.json") | changes


def write_bundle(
    source: Bundle, output: Bundle, train: Mapping[str, Any], metadata: Mapping[str, Any]
) -> None:
    """Write all of a bundle but its weights. What was edited by hand in the configs of `source` is kept."""
    write_json(output.config("metadata"), metadata)
    write_json(output.config("train"), train)
    unedited = derive_configs(source.name, read_json(source.config("train")))
    for stem, config in derive_configs(source.name, train).items():
        own = read_json(source.config(stem)) if source.config(stem).is_file() else {}
        own = upgrade(own) if stem == "inference" else own
        edits = {key: value for key, value in own.items() if value != unedited[stem].get(key, ...)}
        if stem == "inference":  # whose network and preprocessing must be those of the new weights
            parts = _template("inference", train)
            edits = {key: value for key, value in edits.items() if key in parts or key not in config}
            edits["imports"] = list(dict.fromkeys([*edits.get("imports", ()), *config["imports"]]))
        write_json(output.config(stem), config | edits)
    write_text(output.root / "docs" / "README.md", model_card(metadata))
    _copy(source, output, "LICENSE", "configs/logging.conf")


def copy_terms(parent: Bundle, output: Bundle) -> None:
    """Weights that start from those of `parent` are bound by its licences."""
    _copy(parent, output, "docs/data_license.txt")
    if parent.weights_licence:
        _copy(parent, output, "LICENSE")


def _copy(source: Bundle, output: Bundle, *names: str) -> None:
    for name in names:
        if (source.root / name).is_file():
            with atomic_path(output.root / name) as scratch:
                shutil.copyfile(source.root / name, scratch)
