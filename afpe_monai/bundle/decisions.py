"""Storing a bundle's temperature, thresholds and margins, and reading them for the settings of a run."""

import logging

from afpe_monai.analysis.decisions import Decisions
from afpe_monai.analysis.predictions import Predictions, read_predictions
from afpe_monai.bundle.folder import Bundle
from afpe_monai.errors import InputError
from afpe_monai.files import read_json, write_json

logger = logging.getLogger(__name__)


def write_validation(bundle: Bundle, val: Predictions, temperature: float) -> None:
    """Keep the predictions that the decisions come from, and make inference give the same."""
    val.write(bundle.validation_file)
    if val.task.gives_probabilities:
        config = read_json(bundle.config("inference"))
        write_json(bundle.config("inference"), config | {"calibration_temperature": temperature})


def read_decisions(bundle: Bundle, temperature: float = 1.0, sensitivity: float | None = None) -> Decisions:
    """What training chose. For another `sensitivity`, the thresholds are chosen again on the same cases."""
    stored = Decisions.from_json(bundle.chosen)
    if not bundle.task.gives_probabilities:
        return stored
    if temperature != stored.calibration_temperature:
        if stored.thresholds:
            trained = stored.calibration_temperature
            logger.warning(
                "The thresholds are for a calibration_temperature of %g, so none is used.", trained
            )
        return Decisions(temperature)
    if sensitivity == stored.sensitivity:
        return stored
    if not bundle.validation_file.is_file():
        raise InputError(
            f"{bundle.root.name} has no validation.csv to choose thresholds on. Use the folder that training "
            "wrote, or leave out --sensitivity."
        )
    val = read_predictions(bundle.validation_file, bundle.task)
    return Decisions.choose(val, temperature, sensitivity)
