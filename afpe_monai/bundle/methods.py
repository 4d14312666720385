"""How a bundle's weights came about, in sentences for a paper. Only what the run recorded is said."""

from typing import Any

from afpe_monai.analysis.decisions import COVERAGE, Decisions
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.migration import convert
from afpe_monai.bundle.syntax import is_computed
from afpe_monai.files import read_json

_SCALINGS = {
    "hu": "CT values were windowed to {} to {} HU",
    "percentile": "Each scan was scaled to its own 0.5th and 99.5th percentiles",
}
_NAMED = {
    "learning_rate": "a peak learning rate",
    "weight_decay": "a weight decay",
    "batch_size": "a batch size",
}


def describe_training(bundle: Bundle) -> str:
    """Empty for weights that no run of ours trained."""
    facts = bundle.facts
    if "members" in facts or "best_epoch" not in facts:
        return facts.get("methods", "")
    sizes, metric = facts.get("cases"), facts.get("key_metric", "score").strip()
    counts = f" ({sizes['train']:,} training and {sizes['val']:,} validation cases)" if sizes else ""
    sentences = [describe_recipe(bundle, bundle.trained_on + counts)]
    if facts.get("drawn_split"):
        unit = facts.get("grouped_by") or "case, since no patients were known"
        sentences.append(f"The split was drawn by {unit}.")
    scored = sum(f"val_{metric}" in row for row in bundle.history())
    among = f" among the {scored} that were validated" * (scored > 1)
    how = "was the only one that was validated" if scored == 1 else f"had the best validation {metric}{among}"
    sentences += [f"Epoch {facts['best_epoch']} {how}, and was kept.", describe_decisions(bundle, True)]
    return " ".join(sentences).strip()


def describe_recipe(bundle: Bundle, data: str) -> str:
    metadata, config = bundle.metadata, _config(bundle)
    network, backbone, traits = config["network_def"], bundle.facts.get("backbone"), []
    if isinstance(network, dict) and "encoding" in network:
        frame = f", in {config['coordinates']} coordinates" if "coordinates" in network else ""
        traits.append(f"positional encoding: {config['encoding']}{frame}")
    if backbone:
        state = f"its last {config['train_blocks']} block(s) trained" if config["train_blocks"] else "frozen"
        traits.append(f"backbone: {backbone['name']}, {state}")
    if config.get("finetune_from"):
        traits.append("fine-tuned from earlier weights")
    values = [f"{words} of {config[name]}" for name, words in _NAMED.items() if not is_computed(config[name])]
    name = _class_name(network) + f" ({'; '.join(traits)})" * bool(traits)
    sentences = [
        f"The network {name} was trained for a {bundle.task.kind} task on {data} for "
        f"{len(bundle.history()) or config['epochs']} epochs, with {_class_name(config['optimizer'])}, "
        f"{', '.join(values)} and the seed {config['seed']}, using afpe-monai "
        f"{metadata['required_packages_version']['afpe-monai']}, MONAI {metadata['monai_version']} and PyTorch "
        f"{metadata['pytorch_version']}."
    ]
    if config["scan_kind"] == "volume" and (scaling := _SCALINGS.get(str(config["intensity"]))):
        sentences.append(scaling.format(*config["window"]) + ".")
    if isinstance(config.get("pixel_size"), int | float):
        sentences.append(f"Pixels were resampled to {config['pixel_size']:g} mm, within the slices alone.")
    return " ".join(sentences)


def describe_decisions(bundle: Bundle, stating_values: bool) -> str:
    chosen, sentences = Decisions.from_json(bundle.chosen), []
    if chosen.thresholds:
        if _config(bundle).get("calibration_temperature") == "auto":
            value = f" ({chosen.calibration_temperature:g})" * stating_values
            sentences.append(f"A temperature{value} was fitted to the probabilities on validation.")
        rule = f"for a sensitivity of {chosen.sensitivity:g}" if chosen.sensitivity else "by Youden's index"
        sentences.append(f"Thresholds were chosen on validation {rule}.")
    if any(chosen.margins):
        sentences.append(
            f"{COVERAGE:.0%} prediction intervals came from the validation errors (split conformal), and hold "
            "for scans like those."
        )
    if stating_values and (names := bundle.chosen.get("largest_piece")):
        sentences.append(f"Only the largest connected component was kept of {', '.join(names)}.")
    return " ".join(sentences)


def _config(bundle: Bundle) -> dict[str, Any]:
    return convert(read_json(bundle.config("train")), bundle.config("train"), strict=False)


def _class_name(component: Any) -> str:
    return str(component.get("_target_", "") if isinstance(component, dict) else component).rpartition(".")[2]
