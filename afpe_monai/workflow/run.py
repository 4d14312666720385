"""A training run: it checks its data, claims `output_dir`, and turns that folder into a new bundle."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from afpe_monai.analysis.metrics import score
from afpe_monai.bundle.decisions import write_validation
from afpe_monai.bundle.derive import copy_terms, write_bundle
from afpe_monai.bundle.familiarity import read_familiarity
from afpe_monai.bundle.fingerprint import write_fingerprint
from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.bundle.metadata import describe_run
from afpe_monai.bundle.overlap import record_learned
from afpe_monai.bundle.references import as_plain_text, is_computed, referred_to
from afpe_monai.bundle.resolve import Resolved
from afpe_monai.data.cases import Cohort
from afpe_monai.data.dataset import CachedCases, Preprocessor, check_cases
from afpe_monai.data.sources.splitting import write_split
from afpe_monai.errors import InputError
from afpe_monai.files import claim, read_json, write_json
from afpe_monai.tensor_files import save_tensors
from afpe_monai.terminal import bundle_command
from afpe_monai.workflow import output, preflight
from afpe_monai.workflow.distributed import rank, wait_for_all
from afpe_monai.workflow.familiarize import store_familiarity
from afpe_monai.workflow.resuming import check_resumable
from afpe_monai.workflow.scoring import CollectPredictions

logger = logging.getLogger(__name__)


class TrainingRun:
    """One call of `run training`.

    Args:
        source: The bundle whose config is running. It is never changed.
        output_dir: Where the new bundle goes.
        cohort: The data.
        key_metric: The validation score that selects the best epoch; by default the task's usual one.
        overwrite: Replace a run that is already in `output_dir`.
        resume: Go on with the run that is in `output_dir`.
        decided: The outcome of each setting that the data decides, which is saved in its place.
        config: Gives the running config. `configure` supplies it.
        sensitivity: What the thresholds are to reach on validation.

    Attributes:
        output: Where files go now. That is beside the weights of a replaced run until there are new ones.
        chosen: What the latest validation chose. It is saved with that epoch's weights, if they are kept.
        validation: The outputs of the latest validation.
    """

    def __init__(
        self,
        source: Bundle,
        output_dir: Path,
        cohort: Cohort,
        key_metric: str | None,
        overwrite: bool,
        resume: bool,
        decided: Mapping[str, Any] | None = None,
        config: Callable[[], dict[str, Any]] | None = None,
        sensitivity: float | None = None,
    ) -> None:
        if "members" in source.metadata[METADATA_KEY]:
            raise InputError(
                f"{source.root} is an ensemble, which cannot be trained. Use `afpe-monai crossval`."
            )
        if config is None:
            raise InputError("This config needs $afpe_monai.workflow.configure() under `initialize`.")
        self.source = source
        self.output = self.destination = Bundle(output_dir)
        self.cohort = cohort
        self.key_metric = cohort.task.choose_metric(key_metric)
        self.overwrite = overwrite
        self.resume = resume
        self._stated = config()
        self._network: nn.Module | None = None
        self._val: CachedCases | None = None
        self.chosen: dict[str, Any] = {}
        self.sensitivity = sensitivity
        self.validation: CollectPredictions | None = None
        # What belongs to this call alone must not become the new bundle's default.
        defaults = {
            "bundle_root": ".",
            "output_dir": f"runs/{source.name}",
            "overwrite": False,
            "resume": False,
        }
        self.config = {
            **self._stated,
            **defaults,
            **(decided or {}),
            "num_outputs": len(cohort.task.channels),
        }
        self._check_output()

    @property
    def log_folder(self) -> Path:
        return self.output.root / "logs"

    def size_network(self, network: nn.Module, dataset: CachedCases) -> nn.Module:
        """`network`, or one built again if a new `head` cannot fit it to the data's channels and outputs."""
        if "num_channels" in self.config and len(dataset):
            load, *_ = dataset.reading.transforms
            self.config["num_channels"] = len(Preprocessor(load)(dataset.cases[0])["image"])
        has_head = isinstance(getattr(network, "head", None), nn.Linear)
        built_in = ["num_channels", "spatial_dims", *["num_outputs"] * (not has_head)]
        changed = [name for name in built_in if self.config.get(name) != self._stated.get(name)]
        self._network = self._rebuild(changed[0]) if changed else network
        return self._network

    def _rebuild(self, changed: str) -> nn.Module:
        for item, value in self.config.items():
            if item not in ("network", "training") and "network_def" in referred_to(value):
                raise InputError(
                    f"{item} refers to @network_def, which is built before the data sets {changed}. "
                    f"Refer to @network, or give --{changed} {self.config[changed]}."
                )
        return Resolved(self.config | {"bundle_root": self.source.root}, {}).build("network_def")

    def check_data(self, train: CachedCases, val: CachedCases, workers: int = 0) -> None:
        """Read all cases, test cases too, so that every problem is known before any time is spent."""
        for split in ("train", "val"):
            if not self.cohort.splits[split]:
                raise InputError(f"{self.cohort.name} has no {split} cases. Add some, or change the split.")
        test = val.with_cases(self.cohort.splits["test"])
        check_cases(train, val, test, workers=workers)
        preflight.describe_data(self.cohort, {"train": train, "val": val, "test": test})
        preflight.check_validation(self.cohort, val, self.key_metric)
        if parent := self._parent():
            preflight.check_parent(parent, self.config, val, test)
        self._val = val

    def train(self, start: Callable[[], None], dataset: CachedCases, setup: Sequence[Any] = ()) -> None:
        """Write the new bundle's configs, and call `start`, which runs the trainer.

        Args:
            setup: Unused. By naming `train#setup` here, a config has it evaluated once the trainer exists.
        """
        wait_for_all()
        with self._claim() if rank() == 0 else nullcontext():
            if rank() == 0:
                self._write(dataset)
            wait_for_all()
            self.output = (
                self.destination.successor if self.destination.successor.root.is_dir() else self.destination
            )
            try:
                start()
                if rank() == 0:
                    self._store_familiarity()
            except KeyboardInterrupt as interrupt:
                if self.output == self.destination.in_progress():
                    interrupt.add_note("To go on, repeat the command with --resume True.")
                raise
        if rank() == 0:
            configs = [self.output.config("train"), self.output.config("evaluate")]
            command = bundle_command(
                "evaluation", configs, "--output_dir", str(self.output.root / "evaluation")
            )
            logger.info(
                "Wrote the bundle %s. To score it on the test split:\n  %s", self.output.root, command
            )

    def keep(self, network: nn.Module, row: Mapping[str, float]) -> None:
        """Make the weights of `network`, with the epoch's `row` of the history, the bundle's."""
        self._network = network
        output.remove_results(self.output)
        save_tensors(
            {name: tensor.cpu() for name, tensor in network.state_dict().items()}, self.output.weights
        )
        metadata = read_json(self.output.config("metadata"))
        if self.validation:
            decisions, val = self.validation.decide(
                self.config.get("calibration_temperature", 1), self.sensitivity
            )
            write_validation(self.output, val, decisions.calibration_temperature)
            self.chosen |= decisions.to_json()
            row = {
                **row,
                **{f"val_{name}": value for name, value in score(val).items() if f"val_{name}" in row},
            }
        metadata["eval_metrics"] = {
            name: value for name, value in row.items() if name.startswith("val_") and math.isfinite(value)
        }
        metadata[METADATA_KEY] |= {
            "best_epoch": row["epoch"],
            "key_metric": as_plain_text(self.key_metric),
        } | ({"chosen": self.chosen} if self.chosen else {})
        write_json(self.output.config("metadata"), metadata)
        if self.output != self.destination:
            output.promote(self.destination)
            self.output = self.destination

    def _store_familiarity(self) -> None:
        if self._network is None or self._val is None or not self.output.weights.is_file():
            return
        # A resumed run that found no better weights has its statistics already.
        if not self.cohort.task.is_dense and read_familiarity(self.output) is None:
            store_familiarity(self.output, self._network, self.cohort.splits["train"], self._val)

    def _parent(self) -> Bundle | None:
        name = self.config["finetune_from"]
        name = Resolved(self.config, {}).build("finetune_from") if is_computed(name) else name
        return Bundle.find_parent(name)

    def _check_output(self) -> None:
        root = self.destination.root
        if self.resume and self.overwrite:
            raise InputError("resume goes on with a run and overwrite discards it. Set only one.")
        if root.resolve() == self.source.root.resolve() and not (
            self.resume and self.source.checkpoint.exists()
        ):
            raise InputError(f"output_dir {root} is the bundle that is being run. Choose another folder.")
        if not output.is_taken(self.destination) or self.overwrite:
            return
        if not self.resume:
            raise InputError(
                f"{root} already holds a run. Choose another --output_dir, "
                "or add --resume True or --overwrite True."
            )
        check_resumable(run := self.destination.in_progress(), self.config, self.cohort)
        if self.config.get("amp") == "auto" and run.checkpoint.is_file():  # which is to keep its precision
            self.config["amp"] = read_json(run.config("train")).get("amp", "auto")

    @contextmanager
    def _claim(self) -> Iterator[None]:
        with claim(self.destination.root, "run"):
            self._check_output()  # another run may have come and gone while the data was being read
            output.recover(self.destination)
            yield

    def _write(self, dataset: CachedCases) -> None:
        if self.resume and (run := self.destination.in_progress()).checkpoint.is_file():
            write_json(run.config("train"), self.config)
            if run == self.destination:
                output.discard_successor(run)
            return
        run = output.start_afresh(self.destination)
        parent = self._parent()
        metadata = describe_run(self.source, self.cohort, dataset, self.config, parent)
        write_bundle(self.source, run, self.config, metadata)
        if parent:
            copy_terms(parent, run)
        record_learned(run, None if self.cohort.synthetic else dataset, parent)
        if not self.cohort.synthetic:
            write_fingerprint(run, self.cohort)
        if self.cohort.generated_split:
            write_split(run.split_file, self.cohort)
