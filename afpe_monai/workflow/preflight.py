"""What a run says about its data and its starting weights before any time is spent."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from afpe_monai.analysis.cautions import unlearned_warning
from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.overlap import count_learned, leak_warning
from afpe_monai.data.cases import Cohort
from afpe_monai.data.dataset import CachedCases
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.tasks.segmentation import CASE_METRICS
from afpe_monai.terminal import format_table

logger = logging.getLogger(__name__)

# These change what a network computes without changing the shape of any weight.
SILENT_ARGUMENTS = ("num_heads", "post_norm", "final_norm_eps", "rescale", "extent")


def describe_data(cohort: Cohort, datasets: Mapping[str, CachedCases]) -> None:
    task = cohort.task
    counts = ", ".join(f"{len(dataset)} {split}" for split, dataset in datasets.items())
    summaries = {
        split: task.summarize(each.labels().numpy()) for split, each in datasets.items() if len(each)
    }
    table = format_table(["", *summaries], zip(task.outputs, *summaries.values(), strict=True))
    logger.info("Data: %s, with %s cases.\nTask: %s.\n%s", cohort.name, counts, task.kind, table)
    if cohort.unlearned:
        logger.warning("%s", unlearned_warning(cohort.unlearned))


def check_validation(cohort: Cohort, val: CachedCases, metric: str) -> None:
    true = val.labels().numpy()
    ids = [case.id for case in val.cases]
    measures = dict.fromkeys(CASE_METRICS if cohort.task.is_dense else (), np.where(true > 0, 0, np.nan))
    flawless = Predictions(
        cohort.task, ids, np.nan_to_num(true), true, unlearned=cohort.unlearned, measures=measures
    )
    if math.isnan(score(flawless)[metric]):
        raise InputError(
            f"The {len(val)} validation case(s) give no {metric}. They need differing labels, as do the "
            "training cases."
        )


def check_parent(parent: Bundle, config: Mapping[str, Any], *held_out: CachedCases) -> None:
    if count := sum(count_learned(parent, dataset) for dataset in held_out):
        logger.warning("%s", leak_warning(count, "validation and test cases", parent.root.name))
    theirs, ours = read_json(parent.config("inference"))["network_def"], config["network_def"]
    for name in SILENT_ARGUMENTS:
        if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.get(name) != ours.get(name):
            logger.warning(
                "%s was trained with %s %s, and this network has %s, so the weights compute something else. "
                "To keep their meaning, set network_def#%s as it was.",
                *(parent.root.name, name, theirs.get(name, "unset"), ours.get(name, "unset"), name),
            )
