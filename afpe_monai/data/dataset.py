"""Data sets that turn cases into network inputs."""

import hashlib
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from tqdm import tqdm

from afpe_monai.data.cases import Case
from afpe_monai.data.readers.formats import Stamp, file_stamps
from afpe_monai.data.readers.series import files_behind
from afpe_monai.errors import InputError, list_problems, unwrapped
from afpe_monai.files import cache_root, load_tensors, save_tensors
from afpe_monai.version import __version__

logger = logging.getLogger(__name__)

Sample = dict[str, Any]


class Preprocessor:
    """Applies `transform` to the dictionary that stands for a case, and lets an `InputError` out unwrapped.

    Successive cases of one scan, as for the labels of a mask, share the files that were read for the first.
    """

    def __init__(self, transform: Callable) -> None:
        self.transform = transform
        self._scan: object = None
        self._opened: dict[Any, MetaTensor] = {}

    def __call__(self, case: Case) -> Any:
        if case.image is not self._scan:
            self._scan, self._opened = case.image, {}
        sample: Sample = {"id": case.id, "image": case.image, "mask": case.mask, "mask_label": case.label}
        sample.update(spacing=case.spacing, group=case.group, opened=self._opened)
        sample["scan_id"] = case.id.removesuffix(f"#{case.label}")
        with unwrapped():
            return self.transform(sample)


class CachedCases(Dataset):
    """Labelled cases. `reading` runs once for each and is kept on disk; `sampling` runs on every access.

    A cache entry is named after the case's files (path, size and time of change) and the settings of
    `reading`, so a change to either reads the case afresh.

    Args:
        cases: The cases.
        reading: Deterministic transforms that leave a `MetaTensor` under "image", and perhaps a "label".
        sampling: Cheap transforms, which may be random and may return several samples for one case.
        memory_budget: How many bytes of images stay in memory.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        reading: Sequence[Callable],
        sampling: Sequence[Callable],
        *,
        memory_budget: int = 2 * 2**30,
    ) -> None:
        self.cases = cases
        self.reading = Compose(reading)
        self.transform = Compose(sampling)
        settings = hashlib.sha256(pickle.dumps((__version__, list(reading)))).hexdigest()[:16]
        self.folder = cache_root() / "cases" / settings
        self._held: dict[int, dict[str, Tensor]] = {}
        self._room = memory_budget
        self._names: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.cases)

    def __getitem__(self, index: int) -> Sample | list[Sample]:
        case, entry = self.cases[index], self._entry(index)
        image = MetaTensor(entry["image"], affine=entry["affine"].clone())
        return self.transform(
            {"id": case.id, "group": case.group, "image": image, "label": self._label(index)}
        )

    def labels(self) -> Tensor:
        """Every case's target, `(cases, outputs)`."""
        return torch.stack([self._label(index) for index in range(len(self))])

    def find_problems(self, workers: int = 0) -> list[str]:
        """Fill the cache, and say what is wrong with each case that cannot be read."""

        def problem(index: int) -> str | None:
            try:
                self._entry(index)
            except InputError as error:
                return str(error)
            return None

        pool = ThreadPoolExecutor(max(workers, 1))
        try:
            results = pool.map(problem, range(len(self)))
            problems = list(
                filter(None, tqdm(results, "Reading", len(self), leave=False, delay=2, disable=None))
            )
        finally:
            pool.shutdown(cancel_futures=True)
        # Fill the memory before any worker is forked, so that all of them share it.
        for index in range(len(self)):
            if problems or self._room <= 0:
                break
            self._entry(index)
        return problems

    def _label(self, index: int) -> Tensor:
        target = self.cases[index].target
        return self._entry(index)["label"] if target is None else torch.tensor(target, dtype=torch.float32)

    def _entry(self, index: int) -> dict[str, Tensor]:
        if index in self._held:
            return self._held[index]
        first_use = index not in self._names
        if first_use:
            self._names[index] = _fingerprint(self.cases[index])
        name = self._names[index]
        path = self.folder / name[:2] / f"{name}.pt"
        has_room = self._room > 0
        entry = _load_entry(path, mmap=not has_room, verify=first_use)
        if entry is None:
            # Not held yet: kept among the decoder's freed buffers, entries took three times their size.
            return self._write_entry(self.cases[index], path)
        if has_room:
            self._held[index] = entry
            self._room -= entry["image"].nbytes
        return entry

    def _write_entry(self, case: Case, path: Path) -> dict[str, Tensor]:
        sample = Preprocessor(self.reading)(case)
        # A clone, because saving a view would save all that it was cut from.
        entry = {"image": sample["image"].as_tensor().clone(), "affine": sample["image"].affine.clone()}
        if "label" in sample:
            entry["label"] = sample["label"]
        save_tensors(entry, path)
        return entry


class ReadableCases(IterableDataset):
    """Preprocessed samples of the readable cases. What is wrong with the others goes to `problems`."""

    def __init__(self, cases: Sequence[Case], transform: Callable) -> None:
        self.cases = cases
        self.transform = transform
        self.problems: list[str] = []

    def __iter__(self) -> Iterator[Sample | list[Sample]]:
        self.problems, preprocess = [], Preprocessor(self.transform)
        for case in tqdm(self.cases, "Predicting", leave=False, delay=2, disable=None):
            try:
                yield preprocess(case)
            except InputError as error:
                self.problems.append(str(error))

    def raise_problems(self) -> None:
        if self.problems:
            heading = f"{len(self.problems)} of {len(self.cases)} inputs could not be used:"
            raise InputError(list_problems(heading, self.problems))


def check_cases(*datasets: CachedCases, workers: int = 0) -> None:
    """Read every case of `datasets`, and list all that fail in one error."""
    problems = list(
        dict.fromkeys(problem for dataset in datasets for problem in dataset.find_problems(workers))
    )
    if problems:
        raise InputError(list_problems(f"Found {len(problems)} problem(s) in the data set:", problems))


def _load_entry(path: Path, mmap: bool, verify: bool) -> dict[str, Tensor] | None:
    if not path.is_file():
        return None
    try:
        return load_tensors(path, mmap, verify)
    except InputError:
        logger.warning("The cache entry %s is damaged, so its case is read again.", path)
        return None


def _fingerprint(case: Case) -> str:
    digest = hashlib.sha256(repr((case.label, case.spacing, _file_stamps(case.mask))).encode())
    if isinstance(case.image, np.ndarray):
        digest.update(repr((case.image.shape, case.image.dtype.str)).encode())
        digest.update(np.ascontiguousarray(case.image).data)
    else:
        digest.update(repr(_file_stamps(case.image)).encode())
    return digest.hexdigest()[:32]


def _file_stamps(path: Path | None) -> tuple[Stamp, ...]:
    return () if path is None else file_stamps(files_behind(path))
