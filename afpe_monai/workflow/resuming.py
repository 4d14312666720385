"""Whether a stopped run may go on with these settings and this data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from afpe_monai.bundle.fingerprint import find_changes
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.migration import in_first_form
from afpe_monai.bundle.settings import settings_with
from afpe_monai.data.cases import Cohort
from afpe_monai.errors import InputError, list_problems
from afpe_monai.files import read_json


def saved_split(output_dir: Path | str, resume: bool) -> Path | None:
    """The split of the run that is being resumed. Drawn again, it would change with the files' paths."""
    run = Bundle(Path(output_dir)).in_progress()
    return run.split_file if resume and run.checkpoint.is_file() and run.split_file.is_file() else None


def check_resumable(run: Bundle, config: Mapping[str, Any], cohort: Cohort) -> None:
    if not run.checkpoint.is_file():
        # Weights with one epoch of history are those of a run that died before its first checkpoint.
        if len(run.history()) > 1 or (run.weights.is_file() and not run.history()):
            raise InputError(f"{run.root} has no checkpoint.pt to resume from. Use --finetune_from.")
        return
    saved, now = in_first_form(read_json(run.config("train"))), in_first_form(config)
    # The counts follow from the data, which is compared below.
    for name in sorted(
        (saved.keys() | now.keys()) - {*settings_with("x-resume"), "num_channels", "num_outputs"}
    ):
        if (before := saved.get(name)) != (after := now.get(name)):
            change = "differs" if isinstance(after, dict) else f"was {before!r}, and is now {after!r}"
            raise InputError(f"Cannot resume: {name} {change}. Repeat the run's settings.")
    if isinstance(saved["epochs"], int) and now["epochs"] < saved["epochs"]:
        raise InputError(f"Cannot resume with fewer epochs than the run's {saved['epochs']}.")
    if changes := find_changes(run, cohort):
        heading = (
            "Cannot resume, since the data has changed. Restore it, or start a new run with --finetune_from:"
        )
        raise InputError(list_problems(heading, changes))
