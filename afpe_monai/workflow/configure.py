"""The `initialize` step of every config, which puts MONAI's own merge of it through `resolve`."""

import multiprocessing
from collections.abc import Mapping
from typing import Any

from fire.parser import DefaultParseValue
from monai.bundle import ConfigWorkflow

from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.references import as_json, is_computed
from afpe_monai.bundle.resolve import resolve, warn_of_idle
from afpe_monai.bundle.settings import COLUMNS, PATHS, settings_with
from afpe_monai.bundle.weights import load_strictly
from afpe_monai.errors import InputError, unknown_name
from afpe_monai.terminal import shorten_errors, typed_names, typed_text
from afpe_monai.workflow.context import current_workflow, monai_call

_TEXT_SETTINGS = settings_with("format", "path", "name or path", "columns", "text")
_FILES_TO_RUN = {
    "training": "train.json",
    "evaluation": "train.json and evaluate.json",
    "inference": "inference.json",
}


def configure() -> None:
    """Check and complete the settings of the running workflow. It reads no data and writes nothing, because
    `monai.bundle.load` runs it too."""
    shorten_errors()
    # Where loaders start their workers from a server, as from Python 3.14, it imports torch once for all.
    multiprocessing.set_forkserver_preload(["afpe_monai.workflow"])
    workflow = current_workflow()
    parser, overrides = workflow.parser, {}
    merged = {name: _as_written(name, value) for name, value in _without_extras(parser.get()).items()}
    if run := monai_call("run", "override"):
        _check_run_id(workflow)
        # Only what MONAI has lost: it drops a value of None, so `--train_tokens None` would change nothing.
        overrides = {
            name: None if value is None else _as_typed(name, merged[name])
            for name, value in run[0].items()
            if value is None or name in merged
        }
    resolved = resolve(
        Bundle(workflow.config_root_path.resolve().parent),
        [merged],
        overrides,
        config="train" if "train" in merged else "inference",
        run_id=workflow.run_id,
    )
    warn_of_idle(resolved.idle)
    parser.update(resolved.config)
    if parser.get("output#_target_", "").endswith("TrainingRun"):
        parser["output#config"] = lambda: as_json(_without_extras(parser.get()))
    collector = "validate#collector" if "evaluation" in parser else "collector"
    if parser.get(f"{collector}#_target_", "").endswith("CollectPredictions"):
        parser[f"{collector}#bundle"] = "@bundle"  # here, so that stored configs flag unfamiliar cases too
    if load := monai_call(
        "load", "net_override", "copy_model_args", "key_in_ckpt", "model_dict", "full_path"
    ):
        # MONAI would return the network in training mode, with random weights where the file's do not fit.
        *changes, weights, path = load
        network = parser.get_parsed_content("network_def").eval()
        if not any(changes):
            load_strictly(network, weights, path)


def _without_extras(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without MONAI's copy of the metadata, and without what `configure` hands to `TrainingRun`."""
    kept = {name: value for name, value in config.items() if name != "_meta_"}
    if isinstance(output := kept.get("output"), dict):
        kept["output"] = {name: value for name, value in output.items() if name != "config"}
    return kept


def _as_written(name: str, value: Any) -> Any:
    """Undo the parser's rewriting of each `#` in a path as `::`."""
    if isinstance(value, list) and name in PATHS:
        return [_as_written(name, item) for item in value]
    is_path = name in (*PATHS, "finetune_from") and isinstance(value, str) and not is_computed(value)
    return value.replace("::", "#") if is_path else value


def _as_typed(name: str, value: Any) -> Any:
    """A path or a name as it stood on the command line, unless it was quoted or a list."""
    text = typed_text(name) if name in _TEXT_SETTINGS else None
    if text is not None and name in COLUMNS:
        return typed_names(text)
    if text is None or text.startswith(("'", '"', "[")):
        return value
    return text if DefaultParseValue(text) == value else value


def _check_run_id(workflow: ConfigWorkflow) -> None:
    # These two only hold the parts that `training` uses. Running one would do nothing, and succeed.
    if workflow.run_id in workflow.parser and workflow.run_id not in ("train", "validate"):
        if workflow.run_id == "training" and "evaluation" in workflow.parser:
            raise InputError("evaluate.json is for `run evaluation`. Leave it out to train.")
        return
    if workflow.run_id not in _FILES_TO_RUN:
        raise unknown_name("command", workflow.run_id, _FILES_TO_RUN)
    raise InputError(f"`run {workflow.run_id}` needs {_FILES_TO_RUN[workflow.run_id]} as --config_file.")
