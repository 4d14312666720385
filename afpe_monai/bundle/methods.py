"""How a bundle's weights came about, in sentences for a paper. Only what the run recorded is said."""

from typing import Any

from afpe_monai.analysis.decisions import COVERAGE, Decisions
from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.references import is_computed
from afpe_monai.files import read_json


def describe_training(bundle: Bundle) -> str:
    """Empty for weights that no run of ours trained."""
    facts = bundle.metadata[METADATA_KEY]
    if "members" in facts:
        return facts["methods"]
    if "best_epoch" not in facts:
        return ""
    sizes, metric = facts.get("cases"), facts.get("key_metric", "score")
    data = bundle.trained_on + (
        f" ({sizes['train']:,} training and {sizes['val']:,} validation cases)" if sizes else ""
    )
    kept = f"Epoch {facts['best_epoch']} had the best validation {metric}, and was kept."
    return f"{describe_recipe(bundle, data)} {kept} {describe_decisions(bundle, stating_values=True)}".strip()


def describe_recipe(bundle: Bundle, data: str) -> str:
    metadata, config = bundle.metadata, read_json(bundle.config("train"))
    network, backbone = config["network_def"], metadata[METADATA_KEY].get("backbone")
    traits = []
    if isinstance(network, dict) and "encoding" in network:
        frame = f", in {config['coordinates']} coordinates" if "coordinates" in network else ""
        traits.append(f"positional encoding: {config['encoding']}{frame}")
    if backbone:
        state = f"its last {config['train_blocks']} block(s) trained" if config["train_blocks"] else "frozen"
        traits.append(f"backbone: {backbone['name']}, {state}")
    if config.get("finetune_from"):
        traits.append("fine-tuned from earlier weights")
    named = {
        "learning_rate": "a peak learning rate",
        "weight_decay": "a weight decay",
        "batch_size": "a batch size",
    }
    values = [f"{words} of {config[name]}" for name, words in named.items() if not is_computed(config[name])]
    name = _class_name(network) + f" ({'; '.join(traits)})" * bool(traits)
    return (
        f"The network {name} was trained for a {bundle.task.kind} task on {data} for {config['epochs']} "
        f"epochs, with {_class_name(config['optimizer'])}, {', '.join(values)} and the seed "
        f"{config['seed']}, using afpe-monai {metadata['required_packages_version']['afpe-monai']}, "
        f"MONAI {metadata['monai_version']} and PyTorch {metadata['pytorch_version']}."
    )


def describe_decisions(bundle: Bundle, stating_values: bool) -> str:
    chosen, sentences = Decisions.from_json(bundle.chosen), []
    if chosen.thresholds:
        if read_json(bundle.config("train")).get("calibration_temperature") == "auto":
            value = f" ({chosen.calibration_temperature:g})" * stating_values
            sentences.append(f"A temperature{value} was fitted to the probabilities on validation.")
        rule = f"for a sensitivity of {chosen.sensitivity:g}" if chosen.sensitivity else "by Youden's index"
        sentences.append(f"Thresholds were chosen on validation {rule}.")
    if any(chosen.margins):
        sentences.append(
            f"{COVERAGE:.0%} prediction intervals came from the validation errors (split conformal)."
        )
    if bundle.chosen.get("largest_piece") and stating_values:
        sentences.append(f"Only the largest piece was kept of {', '.join(bundle.chosen['largest_piece'])}.")
    return " ".join(sentences)


def _class_name(component: Any) -> str:
    return str(component.get("_target_", "") if isinstance(component, dict) else component).rpartition(".")[2]
