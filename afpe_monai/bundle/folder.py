"""A bundle's folder, and what its metadata says about its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from afpe_monai.errors import InputError, unknown_name
from afpe_monai.files import read_json
from afpe_monai.tasks import Task, build_task
from afpe_monai.versioning import check_format

METADATA_KEY = "afpe_monai"


@dataclass(frozen=True)
class Bundle:
    root: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "root", Path(self.root))

    @classmethod
    def find(cls, name_or_folder: str | Path) -> "Bundle":
        """The bundle in a folder, or else the shipped one of that name."""
        folder, shipped = Path(name_or_folder).expanduser(), shipped_bundles()
        if cls(folder).successor.weights.is_file():  # It was killed while taking the old run's place.
            return cls(folder.resolve()).successor
        if cls(folder).config("metadata").is_file():
            return cls(folder.resolve())
        if str(name_or_folder) in shipped:
            return shipped[str(name_or_folder)]
        if folder.exists():
            raise InputError(f"{folder} is not a bundle: it has no configs/metadata.json.")
        raise unknown_name("bundle or folder", str(name_or_folder), shipped)

    @classmethod
    def find_parent(cls, finetune_from: str | Path | None) -> "Bundle | None":
        """MONAI's parser has turned each `#` of the setting into `::`."""
        return None if finetune_from is None else cls.find(str(finetune_from).replace("::", "#"))

    def config(self, name: str) -> Path:
        return self.root / "configs" / f"{name}.json"

    def overlays(self) -> list[str]:
        """The names of the recipes beside train.json."""
        own = {path.stem for path in self.config("train").parent.glob("*.json")}
        return sorted(own - {"train", "evaluate", "inference", "metadata", "multi_gpu_train"})

    @property
    def successor(self) -> "Bundle":
        """Where a run that replaces this one stays until it has weights."""
        return Bundle(self.root / ".next")

    def in_progress(self) -> "Bundle":
        """The run that `resume` goes on with."""
        new = self.successor
        return new if new.checkpoint.is_file() or new.weights.is_file() else self

    @property
    def weights(self) -> Path:
        return self.root / "models" / "model.pt"

    @property
    def familiarity_file(self) -> Path:
        return self.root / "models" / "familiarity.pt"

    @property
    def checkpoint(self) -> Path:
        return self.root / "checkpoint.pt"

    @property
    def split_file(self) -> Path:
        return self.root / "split.csv"

    @property
    def learned_file(self) -> Path:
        return self.root / "learned.csv"

    @property
    def fingerprint_file(self) -> Path:
        return self.root / "fingerprint.json"

    @property
    def validation_file(self) -> Path:
        return self.root / "validation.csv"

    @property
    def history_file(self) -> Path:
        return self.root / "history.json"

    @cached_property
    def metadata(self) -> dict[str, Any]:
        path = self.config("metadata")
        metadata = read_json(path)
        if not isinstance(metadata, dict) or METADATA_KEY not in metadata:
            raise InputError(f"{path} does not describe an afpe-monai bundle.")
        check_format("metadata", metadata[METADATA_KEY], path)
        return metadata

    @property
    def name(self) -> str:
        """The shipped bundle that this one is, or descends from."""
        return self.metadata["name"]

    @property
    def task(self) -> Task:
        names = self.metadata["network_data_format"]["outputs"]["pred"]["channel_def"]
        own = self.metadata[METADATA_KEY]
        return build_task(
            own["task"], [names[str(i)].strip() for i in range(len(names))], own.get("task_options")
        )

    @property
    def trained_on(self) -> str:
        return self.metadata[METADATA_KEY].get("trained_on", "").strip()

    @property
    def synthetic(self) -> bool:
        """Whether the weights were trained on phantoms."""
        return self.metadata[METADATA_KEY].get("synthetic", False)

    @property
    def unlearned(self) -> tuple[str, ...]:
        """The outputs whose training targets never varied."""
        return tuple(name.strip() for name in self.metadata[METADATA_KEY].get("unlearned", ()))

    @property
    def intensity(self) -> str | list[str]:
        """How the weights' training volumes were scaled."""
        return read_json(self.config("inference")).get("intensity", "by_file")

    @property
    def temperature(self) -> float:
        """What the logits are divided by."""
        return read_json(self.config("inference")).get("calibration_temperature", 1)

    @property
    def target_range(self) -> list[list[float]] | None:
        """For a regression, the least and greatest training target of each output."""
        return self.metadata[METADATA_KEY].get("target_range")

    @property
    def weights_licence(self) -> str | None:
        """The terms of the weights, where their training data imposes any."""
        return self.metadata[METADATA_KEY].get("weights_licence")

    @property
    def chosen(self) -> dict[str, Any]:
        """What was chosen on the validation split, for the epoch that was kept."""
        return self.metadata[METADATA_KEY].get("chosen", {})

    def history(self) -> list[dict[str, float]]:
        if not self.history_file.is_file():
            return []
        rows = check_format("history", read_json(self.history_file), self.history_file)["epochs"]
        return [{key: float("nan") if value is None else value for key, value in row.items()} for row in rows]


def shipped_bundles() -> dict[str, Bundle]:
    package = Path(__file__).resolve().parents[1]
    # A wheel holds the bundles inside the package; a clone has them beside it.
    folder = package / "bundles" if (package / "bundles").is_dir() else package.parent / "bundles"
    return {
        path.parents[1].name: Bundle(path.parents[1])
        for path in sorted(folder.glob("*/configs/metadata.json"))
    }
