"""The `initialize` step of every config: check the settings, and make paths independent of the directory."""

import copy
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigWorkflow

from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import read_json
from afpe_monai.workflow.bundle import Bundle
from afpe_monai.workflow.context import current_workflow, monai_call, shorten_errors, typed_text
from afpe_monai.workflow.settings import FIXED_BY_WEIGHTS, PATHS, check_values, is_computed
from afpe_monai.workflow.weights import load_strictly

# Keys that MONAI reads itself, so that nothing in a config refers to them.
ENTRY_POINTS = {"_meta_", "imports", "initialize", "finalize", "run", "training", "evaluation", "inference"}
TRACKING_KEYS = {"save_execute_config", "trainer", "validator", "evaluator"}


def configure() -> None:
    """Check and complete the settings of the running workflow. It touches neither data nor disk, because
    `monai.bundle.load` runs it too."""
    shorten_errors()
    workflow, run = current_workflow(), monai_call("run")
    config = workflow.parser.get()
    base = _base_config(workflow)
    if run is not None:
        _check_run_id(workflow)
        # MONAI drops these, so `--train_tokens None` would change nothing.
        workflow.parser.update({key: None for key, value in run["override"].items() if value is None})
    if config.get("encoding", "") is None:
        config["encoding"] = "none"
    _check_names(workflow, base)
    check_values(config)
    if "training" not in config or "evaluation" in config:
        _check_fixed(config, base)
    if config["bundle_root"] == ".":
        config["bundle_root"] = workflow.config_root_path.resolve().parent
    for name in PATHS:
        if config.get(name) is not None and not is_computed(config[name]):
            config[name] = _as_path(name, config[name])
    if config.get("manifest") is not None:
        config["manifest"] = _place_manifest(config, base)
    if "#" not in str(config["bundle_root"]):
        config["bundle_root"] = str(config["bundle_root"])  # overlays write `$@bundle_root + '/models'`
    workflow.parser.ref_resolver.reset()
    if (load := monai_call("load")) is not None:
        _guard_load(workflow, load)


def _guard_load(workflow: ConfigWorkflow, load: Mapping[str, Any]) -> None:
    """MONAI would return the network in training mode, with random weights where the file's do not fit."""
    network = workflow.parser.get_parsed_content("network_def").eval()
    if not (load["net_override"] or load["copy_model_args"] or load["key_in_ckpt"]):
        load_strictly(network, load["model_dict"], load["full_path"])


def effective_config() -> dict[str, Any]:
    """The running config, overlays and overrides included, as plain JSON that works from any directory."""
    config = {key: value for key, value in current_workflow().parser.get().items() if key != "_meta_"}
    return _restore_separators(json.loads(json.dumps(copy.deepcopy(config), default=_plain)))


def _plain(value: Any) -> str:
    return str(value.absolute() if isinstance(value, Path) else value)


def _restore_separators(value: Any) -> Any:
    """Undo the parser's rewriting of `@a#b` as `@a::b`."""
    if isinstance(value, dict):
        return {key: _restore_separators(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_separators(item) for item in value]
    return (
        re.sub(r"@[\w:]+", lambda match: match[0].replace("::", "#"), value) if is_computed(value) else value
    )


def _base_config(workflow: ConfigWorkflow) -> dict[str, Any]:
    """The bundle's own file, before overlays and overrides."""
    path = workflow.config_root_path / ("train.json" if "train" in workflow.parser else "inference.json")
    return read_json(path) if path.is_file() else dict(workflow.parser.get())


def _check_run_id(workflow: ConfigWorkflow) -> None:
    # These two only hold the parts that `training` uses. Running one would do nothing, and succeed.
    if workflow.run_id in workflow.parser and workflow.run_id not in ("train", "validate"):
        if workflow.run_id == "training" and "evaluation" in workflow.parser:
            raise InputError("evaluate.json is for `run evaluation`. Leave it out to train.")
        return
    files = {
        "training": "train.json",
        "evaluation": "train.json and evaluate.json",
        "inference": "inference.json",
    }
    if workflow.run_id not in files:
        raise unknown_name("command", workflow.run_id, files)
    raise InputError(f"`run {workflow.run_id}` needs {files[workflow.run_id]} as --config_file.")


def _check_names(workflow: ConfigWorkflow, base: Mapping[str, Any]) -> None:
    config = workflow.parser.get()
    referred = set(re.findall(r"@(\w+)", json.dumps(config, default=str)))
    usable = (base.keys() | referred) & config.keys()
    for name in config.keys() - usable - ENTRY_POINTS - TRACKING_KEYS - {workflow.run_id}:
        settings = [
            key for key in config if key in usable - ENTRY_POINTS and not isinstance(config[key], dict)
        ]
        raise unknown_name("setting", name, settings)


def _check_fixed(config: Mapping[str, Any], base: Mapping[str, Any]) -> None:
    if not Bundle(current_workflow().config_root_path.parent).weights.is_file():
        return
    for name in FIXED_BY_WEIGHTS:
        if name in base and json.dumps(config[name]) != json.dumps(base[name]):
            raise InputError(f"{name} is fixed by the trained weights. Leave it out, or train with it.")


def _as_path(name: str, value: Any) -> Path | list[Path]:
    """A `Path`, which the parser leaves alone. In text it has already turned each `#` into `::`."""
    if isinstance(value, list) and name == "dataset_dir" and "inference" in current_workflow().parser:
        return [Path(str(item).replace("::", "#")).expanduser() for item in value]
    text = str(value) if isinstance(value, str | Path) else typed_text(name)
    if not text:
        raise InputError(f"{name} must be a path; got {value!r}.")
    return Path(text.replace("::", "#")).expanduser()


def _place_manifest(config: Mapping[str, Any], base: Mapping[str, Any]) -> Any:
    """Look for the manifest in `dataset_dir` too, and let a new `dataset_dir` replace a saved manifest."""
    manifest, folder = config["manifest"], config["dataset_dir"]
    if not isinstance(manifest, Path) or not isinstance(folder, Path):
        return manifest
    is_saved = str(manifest) == base.get("manifest")
    if not is_saved or str(folder.absolute()) == base.get("dataset_dir"):
        if not folder.is_dir():
            raise InputError(f"dataset_dir {folder} does not exist. Give the folder that holds the data.")
        return manifest if manifest.exists() else folder / manifest
    if manifest.is_relative_to(folder.absolute()):
        return manifest
    return folder / manifest.name if (folder / manifest.name).is_file() else None
