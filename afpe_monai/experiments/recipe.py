"""What all runs of an experiment share: a bundle, its overlays and settings."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.bundle import ConfigWorkflow

from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.migration import NEW_SETTINGS, in_first_form
from afpe_monai.bundle.resolve import Resolved, find_overlay, resolve
from afpe_monai.bundle.settings import INCIDENTAL, PATHS
from afpe_monai.data.cases import Cohort
from afpe_monai.encodings import AFPE
from afpe_monai.errors import InputError
from afpe_monai.files import read_json
from afpe_monai.networks.base import find_positions

PATH_SETTINGS = (*PATHS, "finetune_from", "backbone")
SET_FOR_EACH_RUN = ("bundle_root", "output_dir", "overwrite", "resume", "seed")
# Changes with any setting, so it is named only when no setting explains the change.
DIGEST = "data_and_config"


class Workflow(ConfigWorkflow):
    """A config that is initialised, and so checked, but not yet run."""

    def __init__(self, bundle: Bundle, resolved: Resolved) -> None:
        super().__init__(str(bundle.config("train")), workflow_type=None, **resolved.config)
        self.initialize()

    def call_after_epochs(self, handler: Callable[[Engine], None]) -> None:
        """Add a handler to the trainer, but not to the config that the run saves."""
        # The steps before the last one seed and build the network, so they must precede the trainer.
        for step in range(len(self.parser["training"]) - 1):
            self.parser.get_parsed_content(f"training#{step}")
        self.parser.get_parsed_content("train#trainer").add_event_handler(Events.EPOCH_COMPLETED, handler)


@dataclass(frozen=True)
class Setup:
    """What a recipe comes to with some overrides.

    Attributes:
        scales: The starting scale of each axis, as a number, for AFPE and IFPE.
        digest: Sums up the config and the cases' ids and labels, wherever the files lie.
        idle: Why each setting that has no effect has none.
    """

    config: Mapping[str, Any]
    cohort: Cohort
    metric: str
    scales: list[float] | None
    digest: str
    idle: Mapping[str, str]

    def trains_like(self, other: "Setup") -> bool:
        """The digest leaves out what may change on resuming, though that can change the scores."""
        same_rest = all(
            self.config.get(name) == other.config.get(name) for name in (*PATH_SETTINGS, *INCIDENTAL)
        )
        return same_rest and self.digest == other.digest


@dataclass(frozen=True)
class Recipe:
    bundle: Bundle
    overlays: Sequence[Path]
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        refuse_reserved(self.settings)

    @classmethod
    def find(cls, bundle: str, overlays: Sequence[str], settings: Mapping[str, Any]) -> "Recipe":
        """Each overlay is a file, or the name of one in the bundle's configs."""
        source = Bundle.find(bundle)
        recipe = cls(source, [find_overlay(source, name) for name in overlays], settings)
        resolve(source, recipe.overlays)
        return recipe

    @property
    def changes(self) -> dict[str, Any]:
        """All that the overlays and settings change in the bundle's train.json."""
        overlaid = {name: value for file in self.overlays for name, value in read_json(file).items()}
        return overlaid | dict(self.settings)

    def resolve(self, overrides: Mapping[str, Any]) -> Resolved:
        return resolve(self.bundle, self.overlays, {**self.settings, **overrides})

    def train(
        self,
        output: Bundle,
        overrides: Mapping[str, Any],
        after_epoch: Callable[[Engine], None] | None = None,
    ) -> None:
        """Train into `output`, going on from what it holds."""
        workflow = Workflow(
            self.bundle, self.resolve({**overrides, "output_dir": output.root, "resume": True})
        )
        if after_epoch:
            workflow.call_after_epochs(after_epoch)
        workflow.run()


def evaluate(trained: Bundle, split: str, output: Path, resamples: int, **more: Any) -> dict[str, Any]:
    """Score one split into the folder `output`, and return its metrics.json."""
    settings = {
        "split": split,
        "output_dir": str(output),
        "overwrite": True,
        "report": False,
        "resamples": resamples,
    }
    Workflow(trained, resolve(trained, [trained.config("evaluate")], settings | more)).run()
    return read_json(output / "metrics.json")


@dataclass
class Checker:
    """Finds the faults of settings before any run has started. It reads each data set's listing once."""

    recipe: Recipe
    _cohorts: dict[str, Cohort] = field(default_factory=dict)

    def check(self, overrides: Mapping[str, Any]) -> Setup:
        resolved = self.recipe.resolve(overrides)
        config, positions = resolved.config, find_positions(_build_network(resolved))
        source = repr([resolved.build(f"cohort#{name}") for name in config["cohort"]])
        if source not in self._cohorts:
            self._cohorts[source] = resolved.build("cohort")
        cohort = self._cohorts[source]
        metric = cohort.task.choose_metric(config["key_metric"])
        scales = (
            positions.encoding.scales.tolist() if positions and isinstance(positions.encoding, AFPE) else None
        )
        return Setup(config, cohort, metric, scales, self._digest(resolved, cohort), resolved.idle)

    def _digest(self, resolved: Resolved, cohort: Cohort) -> str:
        """For what release 0.1.0 could do, the digest that it stored: of its form of the config, parsed."""
        defaults = resolve(self.recipe.bundle).config
        unchanged = [name for name in NEW_SETTINGS if resolved.config.get(name) == defaults.get(name)]
        config = in_first_form(resolved.config) | _plain_encoding(resolved)
        kept = portable(
            {name: config[name] for name in config.keys() - {*SET_FOR_EACH_RUN, *PATHS, *unchanged}}
        )
        settings = json.dumps(kept, sort_keys=True).replace("#", "::")
        cases = {split: [(case.id, case.target) for case in cases] for split, cases in cohort.splits.items()}
        text = f"[{settings}, {json.dumps(cases, sort_keys=True, default=float)}]"
        return hashlib.sha256(text.encode()).hexdigest()[:12]


def refuse_reserved(settings: Mapping[str, Any], reserved: Sequence[str] = SET_FOR_EACH_RUN) -> None:
    for name in reserved:
        if name in settings:
            raise InputError(f"{name} is set for each run by this command. Leave it out.")


def portable(settings: Mapping[str, Any], without: Sequence[str] = INCIDENTAL) -> dict[str, Any]:
    """Settings as JSON that says nothing of this machine: a path is cut to its last part."""
    kept = {
        name: Path(value).name if name in PATH_SETTINGS and value else value
        for name, value in settings.items()
        if name not in without
    }
    return json.loads(json.dumps(kept, default=str))


def refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any], where: object) -> None:
    for name in sorted(before.keys() | now.keys(), key=lambda name: (name == DIGEST, name)):
        was, is_now = (repr(each[name]) if name in each else "not set" for each in (before, now))
        if (name in before, before.get(name)) != (name in now, now.get(name)):
            raise InputError(
                f"{where} was begun with other settings: {name} was {was}, and is now {is_now}. "
                "Repeat its settings, or start a new one elsewhere."
            )


def _build_network(resolved: Resolved) -> Any:
    try:
        return resolved.build("network_def")
    except RuntimeError as error:
        if isinstance(error.__cause__, TypeError):
            raise InputError(f"Cannot build the network: {error.__cause__}.") from error
        raise


def _plain_encoding(resolved: Resolved) -> dict[str, Any]:
    """One spelling for equal encodings: a rule stands as its scales, and fixed IFPE as the AFPE it is."""
    if "scales" not in resolved.config["network_def"]:
        return {}
    encoding, scales = resolved.config["encoding"], resolved.build("network_def#scales")
    if isinstance(scales, list | tuple) and len(set(scales)) == 1:
        scales = scales[0]
    if encoding == "ifpe" and resolved.config["learn_scales"] is False:
        encoding = "afpe"
    if encoding == "afpe" and isinstance(scales, int | None):
        scales = float(scales or 1)
    return {"encoding": encoding, "scales": scales}
