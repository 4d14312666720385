"""The one way from a bundle, its overlays and its overrides to a checked config."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser
from monai.bundle.utils import merge_kv

from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.migration import upgrade
from afpe_monai.bundle.references import as_json, as_plain_text, is_computed, reachable, referred_to
from afpe_monai.bundle.settings import COLUMNS, PATHS, SETTINGS, check_values, settings_with, why_idle
from afpe_monai.errors import InputError, unknown_name, unwrapped
from afpe_monai.files import read_json

logger = logging.getLogger(__name__)

Overlay = Path | Mapping[str, Any]

# Keys that MONAI reads itself, so that nothing in a config refers to them.
ENTRY_POINTS = ("imports", "initialize", "finalize", "run", "training", "evaluation", "inference")
_TRACKING_KEYS = ("save_execute_config", "trainer", "validator", "evaluator")


@dataclass(frozen=True)
class Resolved:
    """A checked config, and why each override that has no effect has none."""

    config: dict[str, Any]
    idle: dict[str, str]

    @cached_property
    def parser(self) -> ConfigParser:
        return ConfigParser(copy.deepcopy(self.config))

    def build(self, item: str) -> Any:
        """The object that an item stands for. Each is built once."""
        with unwrapped():
            return self.parser.get_parsed_content(item)


def resolve(
    bundle: Bundle,
    overlays: Sequence[Overlay] = (),
    overrides: Mapping[str, Any] | None = None,
    *,
    config: str = "train",
    run_id: str | None = None,
) -> Resolved:
    """Merge and check a config. This reads no scan, builds nothing, and changes no file and no argument.

    Args:
        overlays: Applied in order, as `--config_file` does.
        overrides: What the user typed, with `a#b` for nested items.
        config: "train" or "inference", the bundle's file to start from.
        run_id: An item of the user's own that is about to be run.
    """
    overrides = overrides or {}
    start = [bundle.config(config)] if bundle.config(config).is_file() or not overlays else []
    first, *layers = (_read(layer) for layer in [*start, *overlays])
    base, merged = upgrade(first), upgrade(_merge(first, [*layers, overrides]))
    if merged.get("encoding", "") is None:  # what the command line makes of `--encoding None`
        merged["encoding"] = "none"
    merged |= {name: _as_columns(merged[name], merged) for name in COLUMNS if merged.get(name) is not None}
    _check_names(merged, base, [*ENTRY_POINTS, *_TRACKING_KEYS, run_id])
    check_values(merged)
    if "training" not in merged or "evaluation" in merged:
        _check_fixed(merged, base, bundle)
    elif merged.get("resume") is True:
        _keep_decisions(merged)
    if merged.get("intensity") == "auto" and ("evaluation" in merged or config == "inference"):
        merged["intensity"] = bundle.intensity
    if merged.get("calibration_temperature") == "auto" and ("evaluation" in merged or config == "inference"):
        merged["calibration_temperature"] = bundle.temperature
    _place_paths(merged, base, bundle)
    return Resolved(merged, dict(_find_idle(merged, overrides, bundle, run_id)))


def warn_of_idle(idle: Mapping[str, str]) -> None:
    for name, reason in idle.items():
        logger.warning("%s has no effect: %s.", name, reason)


def find_overlay(bundle: Bundle, name: str) -> Path:
    """A file, or the name of one in the bundle's configs, with or without its suffix."""
    file = Path(name) if Path(name).is_file() else bundle.config(name.removesuffix(".json"))
    if not file.is_file():
        raise unknown_name("overlay or file", name, bundle.overlays())
    return file


def _read(overlay: Overlay) -> dict[str, Any]:
    content = read_json(overlay) if isinstance(overlay, Path) else overlay
    if not isinstance(content, Mapping):
        raise InputError(f"The overlay {overlay} must be a .json file that maps settings to values.")
    return dict(content)


def _merge(base: dict[str, Any], layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    parser = ConfigParser(copy.deepcopy(base))
    for layer in copy.deepcopy(layers):
        for name, value in layer.items():
            try:
                merge_kv(parser, name, value)
            except (KeyError, IndexError, ValueError) as error:
                raise InputError(f"The setting {name} names a part that the config lacks.") from error
    return parser.get()


def _as_columns(value: Any, config: Mapping[str, Any]) -> Any:
    """Column names as text, although `$ spent` or `% stenosis` would be instructions to MONAI."""

    def is_reference(text: Any) -> bool:
        return is_computed(text) and any(name in config for name in referred_to(text))

    if is_reference(value) or (isinstance(value, str) and value.startswith("$[")):
        return value
    if isinstance(value, list | tuple):
        return [name if is_reference(name) else as_plain_text(str(name)) for name in value]
    return as_plain_text(str(value))


def _check_names(config: Mapping[str, Any], base: Mapping[str, Any], entry_points: Sequence[Any]) -> None:
    usable = base.keys() | set(referred_to(config))
    for name in config:
        if name not in usable and name not in entry_points:
            raise unknown_name("setting", name, [key for key in config if key in usable and key in SETTINGS])


def _check_fixed(config: Mapping[str, Any], base: Mapping[str, Any], bundle: Bundle) -> None:
    for name in settings_with("x-weights"):
        if name in base and as_json(config[name]) != as_json(base[name]) and bundle.weights.is_file():
            raise InputError(f"{name} is fixed by the trained weights. Leave it out, or train with it.")


def _keep_decisions(config: dict[str, Any]) -> None:
    """A resumed run scales its volumes as it did, whatever `auto` would decide today."""
    if config.get("intensity") == "auto" and not is_computed(config["output_dir"]):
        run = Bundle(_as_path("output_dir", config["output_dir"])).in_progress()
        if run.checkpoint.is_file():
            config["intensity"] = run.intensity


def _find_idle(
    config: Mapping[str, Any], overrides: Mapping[str, Any], bundle: Bundle, run_id: str | None
) -> Iterator[tuple[str, str]]:
    used = reachable(config, [*ENTRY_POINTS, *_TRACKING_KEYS, run_id or "run"])
    for name in overrides:
        if name not in SETTINGS or name not in config or overrides[name] is None:
            continue
        if name not in used:
            yield name, "nothing in this config refers to it"
        elif name == "split_seed" and "evaluation" in config and bundle.split_file.is_file():
            yield name, f"the split in {bundle.split_file} is used"
        elif reason := why_idle(name, config):
            yield name, reason


def _place_paths(config: dict[str, Any], base: Mapping[str, Any], bundle: Bundle) -> None:
    """Make each path a `Path`, which MONAI's parser leaves alone, and free of the working directory."""
    if config.get("bundle_root", ".") == ".":
        config["bundle_root"] = bundle.root.resolve()
    for name in PATHS:
        if isinstance(config.get(name), list) and name == "dataset_dir" and "inference" in config:
            config[name] = [Path(str(item)).expanduser() for item in config[name]]
        elif config.get(name) is not None and not is_computed(config[name]):
            config[name] = _as_path(name, config[name])
    if isinstance(config.get("manifest"), Path) and isinstance(config.get("dataset_dir"), Path):
        config["manifest"] = _place_manifest(config["manifest"], config["dataset_dir"], base)
    if "#" not in str(config["bundle_root"]):
        config["bundle_root"] = str(config["bundle_root"])  # overlays write `$@bundle_root + '/models'`


def _as_path(name: str, value: Any) -> Path:
    if not value or not isinstance(value, str | Path):
        raise InputError(f"{name} must be a path; got {value!r}.")
    return Path(value).expanduser()


def _place_manifest(manifest: Path, folder: Path, base: Mapping[str, Any]) -> Path | None:
    """Look for the manifest in `dataset_dir` too, and let a new `dataset_dir` replace a saved manifest."""
    is_saved = str(manifest) == base.get("manifest")
    if not is_saved or str(folder.absolute()) == base.get("dataset_dir"):
        if not folder.is_dir():
            raise InputError(f"dataset_dir {folder} does not exist. Give the folder that holds the data.")
        return manifest if manifest.exists() else folder / manifest
    if manifest.is_relative_to(folder.absolute()):
        return manifest
    return folder / manifest.name if (folder / manifest.name).is_file() else None
