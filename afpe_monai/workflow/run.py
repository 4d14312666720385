"""A training run: it checks its data, claims `output_dir`, and turns that folder into a new bundle."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from afpe_monai.analysis.metrics import score
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.data.cases import Cohort
from afpe_monai.data.dataset import CachedCases, check_cases
from afpe_monai.data.sources.splitting import write_split
from afpe_monai.errors import InputError
from afpe_monai.files import claim, read_json, remove_scratch_files, write_json
from afpe_monai.workflow.bundle import METADATA_KEY, Bundle, bundle_command, shipped_bundles
from afpe_monai.workflow.configure import effective_config
from afpe_monai.workflow.context import current_workflow
from afpe_monai.workflow.derive import describe_run, write_bundle
from afpe_monai.workflow.distributed import rank, wait_for_all
from afpe_monai.workflow.overlap import count_learned, leak_warning, record_learned
from afpe_monai.workflow.settings import INCIDENTAL
from afpe_monai.workflow.weights import find_parent

logger = logging.getLogger(__name__)

RUN_PARTS = ("configs", "models", "checkpoint.pt", "history.json", "split.csv", "learned.csv", "logs")
RESULT_FILES = ("predictions.csv", "metrics.json", "report.html")


class TrainingRun:
    """One call of `run training`.

    Args:
        source: The bundle whose config is running. It is never changed.
        output_dir: Where the new bundle goes.
        cohort: The data.
        key_metric: The validation score that selects the best epoch; by default the task's usual one.
        overwrite: Replace a run that is already in `output_dir`.
        resume: Go on with the run that is in `output_dir`.
    """

    def __init__(
        self,
        source: Bundle,
        output_dir: Path,
        cohort: Cohort,
        key_metric: str | None,
        overwrite: bool,
        resume: bool,
    ) -> None:
        self.source = source
        self.output = Bundle(output_dir)
        self.log_folder = self.output.root / "logs"
        self.cohort = cohort
        self.key_metric = cohort.task.choose_metric(key_metric)
        self.overwrite = overwrite
        self.resume = resume
        self.config = effective_config()
        # What belongs to this call alone must not become the new bundle's default.
        defaults = {
            "bundle_root": ".",
            "output_dir": f"runs/{source.name}",
            "overwrite": False,
            "resume": False,
        }
        self.config.update(defaults, num_outputs=len(cohort.task.outputs))
        self._check_output()

    def check_data(self, train: CachedCases, val: CachedCases, workers: int = 0) -> None:
        """Read all cases, test cases too, so that every problem is known before any time is spent."""
        for split in ("train", "val"):
            if not self.cohort.splits[split]:
                raise InputError(f"{self.cohort.name} has no {split} cases. Add some, or change the split.")
        test = CachedCases(self.cohort.splits["test"], val.reading.transforms, [], memory_budget=0)
        check_cases(train, val, test, workers=workers)
        true = val.labels().numpy()
        perfect = Predictions(
            self.cohort.task, [case.id for case in val.cases], val.labels().nan_to_num().numpy(), true
        )
        if math.isnan(score(perfect)[self.key_metric]):
            raise InputError(
                f"The {len(val)} validation case(s) give no {self.key_metric}. They need differing labels."
            )
        counts = ", ".join(f"{len(cases)} {split}" for split, cases in self.cohort.splits.items())
        logger.info("Data: %s, with %s cases.", self.cohort.name, counts)
        if (parent := self._parent()) and (count := count_learned(parent, [*val.cases, *test.cases])):
            logger.warning(leak_warning(count, "validation and test cases", parent.root.name))

    def train(self, start: Callable[[], None], dataset: CachedCases) -> None:
        """Write the new bundle's configs, and call `start`, which runs the trainer."""
        wait_for_all()
        with self._claim() if rank() == 0 else nullcontext():
            if rank() == 0:
                self._write(dataset)
            wait_for_all()
            try:
                start()
            except KeyboardInterrupt as interrupt:
                interrupt.add_note("To go on, repeat the command with --resume True.")
                raise
        if rank() == 0:
            configs = [self.output.config("train"), self.output.config("evaluate")]
            logger.info("Wrote the bundle %s. To score it on the test split:", self.output.root)
            logger.info(
                "  %s",
                bundle_command("evaluation", configs, "--output_dir", str(self.output.root / "evaluation")),
            )

    def record_best(self, row: Mapping[str, float]) -> None:
        metadata = read_json(self.output.config("metadata"))
        scores = {
            name: value for name, value in row.items() if name.startswith("val_") and math.isfinite(value)
        }
        metadata["eval_metrics"] = scores
        metadata[METADATA_KEY]["best_epoch"] = row["epoch"]
        write_json(self.output.config("metadata"), metadata)

    def _parent(self) -> Bundle | None:
        return find_parent(current_workflow().parser.get_parsed_content("finetune_from"))

    def _check_output(self) -> None:
        root = self.output.root
        if self.resume and self.overwrite:
            raise InputError("resume goes on with a run and overwrite discards it. Set only one.")
        if root.resolve() == self.source.root.resolve() and not (
            self.resume and self.output.checkpoint.exists()
        ):
            raise InputError(f"output_dir {root} is the bundle that is being run. Choose another folder.")
        if root.is_file():
            raise InputError(f"output_dir {root} is a file. Name a folder.")
        taken = [part for part in (*RUN_PARTS, "docs", "LICENSE") if (root / part).exists()]
        if not taken:
            return
        if not self._holds_run():
            raise InputError(
                f"{root} already has {', '.join(taken)}, which no run wrote. Choose another folder."
            )
        if self.resume:
            self._check_same_settings()
        elif not self.overwrite:
            raise InputError(
                f"{root} already holds a run. Choose another --output_dir, "
                "or add --resume True or --overwrite True."
            )

    def _holds_run(self) -> bool:
        """Whether the folder's contents are ours to replace: a bundle of ours, or the start of one."""
        metadata = self.output.config("metadata")
        if metadata.is_file():
            return (
                METADATA_KEY in read_json(metadata)
                and Bundle(self.output.root.resolve()) not in shipped_bundles().values()
            )
        return not any(
            path.is_file() and not path.name.startswith(".") for path in self.output.root.rglob("*")
        )

    def _check_same_settings(self) -> None:
        if not self.output.checkpoint.is_file():
            if len(self.output.history()) > 1:
                raise InputError(
                    f"{self.output.root} has no checkpoint.pt to resume from. Use --finetune_from."
                )
            return
        saved = read_json(self.output.config("train"))
        for name in sorted((saved.keys() | self.config.keys()) - {"epochs", *INCIDENTAL}):
            before, now = saved.get(name), self.config.get(name)
            if before != now:
                change = "differs" if isinstance(now, dict) else f"was {before!r}, and is now {now!r}"
                raise InputError(f"Cannot resume: {name} {change}. Repeat the run's settings.")
        if isinstance(saved["epochs"], int) and self.config["epochs"] < saved["epochs"]:
            raise InputError(f"Cannot resume with fewer epochs than the run's {saved['epochs']}.")

    @contextmanager
    def _claim(self) -> Iterator[None]:
        with claim(self.output.root, "run"):
            self._check_output()  # another run may have come and gone while the data was being read
            for folder in ("", "configs", "docs", "models"):
                remove_scratch_files(self.output.root / folder)
            yield

    def _write(self, dataset: CachedCases) -> None:
        if self.resume and self.output.checkpoint.is_file():
            write_json(self.output.config("train"), self.config)
            return
        stale = [self.output.checkpoint, self.output.history_file, self.output.split_file]
        if self.overwrite:
            stale += [self.output.root / name for name in RESULT_FILES]
        for path in [*stale, *self.log_folder.glob("events.out.*")]:
            path.unlink(missing_ok=True)
        shutil.rmtree(self.output.weights.parent, ignore_errors=True)
        write_bundle(self.source, self.output, self.config, describe_run(self.source, self.cohort, dataset))
        learned = [] if self.cohort.synthetic else self.cohort.splits["train"]
        record_learned(self.output, learned, self._parent())
        if self.cohort.generated_split:
            write_split(self.output.split_file, self.cohort)
