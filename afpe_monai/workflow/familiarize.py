"""Storing what the training cases look like to the weights that a run kept."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from monai.inferers import SimpleInferer
from torch import nn
from tqdm import tqdm

from afpe_monai.bundle.familiarity import Appearance, Familiarity
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.weights import load_weights
from afpe_monai.data.batches import collate
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import CachedCases
from afpe_monai.workflow.features import appearances, average, infer_with_features, stack
from afpe_monai.workflow.steps import PrepareBatch

logger = logging.getLogger(__name__)

MOST_CASES = 2000  # of each split


def store_familiarity(bundle: Bundle, network: nn.Module, train: Sequence[Case], val: CachedCases) -> None:
    """Write the statistics of the weights of `bundle`. They fit `network`, which is left as it is."""
    device = next(network.parameters()).device
    network = load_weights(copy.deepcopy(network), bundle, device)
    with _without_repeated_warnings():
        learned = _look_at(val.with_cases(_some(train)), network, device)
        held_out = _look_at(val.with_cases(_some(val.cases)), network, device)
    if learned is None or held_out is None:
        logger.info("The network gives no features to its last layer, so it cannot flag unfamiliar inputs.")
    elif not np.ptp(learned.features, axis=0).any():
        logger.info("All training cases have the same features, so unfamiliar inputs cannot be flagged.")
    else:
        familiarity = Familiarity.fit(learned, held_out)
        familiarity.write(bundle)
        logger.info(
            "With %d validation case(s), expect %.0f%% of inputs like them to be flagged as unfamiliar.",
            len(held_out.features),
            100 * familiarity.false_alarm_rate,
        )


def _some(cases: Sequence[Case]) -> list[Case]:
    chosen = np.random.default_rng(0).permutation(len(cases))[:MOST_CASES]
    return [cases[index] for index in sorted(chosen)]


@torch.no_grad()
def _look_at(dataset: CachedCases, network: nn.Module, device: torch.device) -> Appearance | None:
    cases = []
    for index in tqdm(range(len(dataset)), "Describing the data", leave=False, delay=2, disable=None):
        batch = collate([dataset[index]])
        image, _, _, geometry = PrepareBatch()(batch, device)
        _, features = infer_with_features(SimpleInferer(), image, network, **geometry)
        if features is None or not np.isfinite(features).all():
            return None
        cases.append(average(appearances(batch, features)))
    return stack(cases)


@contextmanager
def _without_repeated_warnings() -> Iterator[None]:
    """The run has given each case's warnings already."""
    data_logger = logging.getLogger("afpe_monai.data")
    level = data_logger.level
    data_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        data_logger.setLevel(level)
