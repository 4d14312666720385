"""What a model reads of a case: one scan, or several series on their own grids, and its covariates."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from afpe_monai.data.cases import Case
from afpe_monai.data.covariates import covariate_cells, stack_covariates
from afpe_monai.data.geometry import source_indices
from afpe_monai.data.readers.dicom.series import files_behind, list_series
from afpe_monai.data.readers.formats import file_stamps
from afpe_monai.data.readers.guards import reading
from afpe_monai.data.transforms.base import UnfitInput
from afpe_monai.errors import InputError, list_problems, unknown_name
from afpe_monai.tables import name_key

Sample = dict[str, Any]


@dataclass(frozen=True)
class CaseInputs:
    """Splits a case into scans that are preprocessed one by one, and joins the results.

    Attributes:
        series, covariates, categories, cropped: The settings of those names.
        placed: Whether series lie in the patient's coordinates, as volumes in mm do.
    """

    series: Sequence[str] = ()
    covariates: Sequence[str] = ()
    categories: Sequence[Sequence[str]] = ()
    cropped: bool = False
    placed: bool = False

    def split(self, case: Case) -> list[Case]:
        """A case for each series that `case` has. Without `series`, `case` itself."""
        if self.cropped and case.mask is None:
            raise UnfitInput(
                "It has no mask, but the model was trained on scans that were cut to theirs. "
                "Give --mask, a manifest's column mask, or --segmented."
            )
        if not self.series:
            return [case]
        indices = {name_key(name): index for index, name in enumerate(self.series)}
        scans = self._scans(case)
        if unknown := [name for name in scans if name_key(name) not in indices]:
            raise InputError(f"{case.id}: {unknown_name('series', unknown[0], self.series)}")
        return [
            replace(
                case, scan={name: scan}, channels=(), id=f"{case.id} ({name})", series=indices[name_key(name)]
            )
            for name, scan in sorted(scans.items(), key=lambda item: indices[name_key(item[0])])
        ]

    def split_all(self, cases: Sequence[Case]) -> list[Case]:
        """For fitting. A case that cannot be split is reported when all are read."""
        parts = []
        for case in cases:
            with suppress(InputError):
                parts += self.split(case)
        return parts

    def _scans(self, case: Case) -> Mapping[str, Any]:
        if case.channel_names:
            return dict(zip(case.channel_names, (case.scan, *case.channels), strict=True))
        if isinstance(case.scan, Path) and case.scan.is_dir() and not case.channels:
            with reading(case.scan):
                return choose_series(case.scan, self.series)
        if len(self.series) > 1 or case.channels:
            if isinstance(case.scan, Path) and not case.scan.exists():
                raise InputError(f"{case.scan}: no such file or folder.")
            raise InputError(
                f"{case.id} does not say which of the series {', '.join(self.series)} it is. Give a study's "
                "DICOM folder, a --manifest with a column for each, or in Python a dictionary of scans."
            )
        return {self.series[0]: case.scan}

    def join(self, case: Case, results: Mapping[int | None, Any]) -> Any:
        """The sample of `case`, or one for each clip, from what each of its series gave, by its index."""
        shared: Sample = {}
        if self.covariates:
            shared["covariates"] = self.encode([case])[0]
            shared["covariate_cells"] = covariate_cells(case, self.covariates)
        if not self.series:
            own = results[None]
            return [each | shared for each in own] if isinstance(own, list) else own | shared
        clips = {index: own if isinstance(own, list) else [own] for index, own in results.items()}
        count, samples = max(map(len, clips.values())), []
        for clip in range(count):
            scans = {index: own[clip * len(own) // count] for index, own in clips.items()}
            label = {key: value for key, value in next(iter(scans.values())).items() if key == "label"}
            sample = {"id": case.id, "group": case.patient, **label, **shared}
            sample["scans"] = [scans.get(index) for index in range(len(self.series))]
            samples.append(sample | (_place(sample["scans"]) if self.placed else {}))
        return samples

    def encode(self, cases: Sequence[Case]) -> Tensor:
        """The covariates, `(cases, covariates)`."""
        return stack_covariates(cases, self.covariates, self.categories)

    def read(self, case: Case, preprocess: Callable[[Case], Any]) -> Any:
        return self.join(case, {part.series: preprocess(part) for part in self.split(case)})


def choose_series(study: Path, names: Sequence[str]) -> dict[str, Path]:
    """A file of each DICOM series whose description is one of `names`, or else holds all of its words."""
    return _choose_series(study, tuple(names), hash(file_stamps(files_behind(study))))


@lru_cache(maxsize=2**14)  # Planning, fitting and reading each ask for every study.
def _choose_series(study: Path, names: tuple[str, ...], state: int) -> dict[str, Path]:
    if not (found := list_series(study)):
        raise InputError("this folder holds no DICOM series of CT, MR or PET slices.")
    words, summaries = (
        [_words(each.first.description) for each in found],
        [each.describe(study) for each in found],
    )
    chosen: dict[str, int] = {}
    for name in names:
        fits = [index for index, own in enumerate(words) if own == _words(name)]
        fits = fits or [index for index, own in enumerate(words) if {*own} >= {*_words(name)}]
        if len(fits) > 1:
            heading = f"{len(fits)} series fit {name!r}. Name one's file in a manifest's column of that name:"
            raise InputError(list_problems(heading, [summaries[index] for index in fits]))
        for other in (other for other, index in chosen.items() if [index] == fits):
            raise InputError(f"both {other!r} and {name!r} fit {summaries[fits[0]]}. Use more words.")
        if fits:
            chosen[name] = fits[0]
    if not chosen:
        heading = f"no series' description has the words of {' or '.join(map(repr, names))}. There are:"
        raise InputError(list_problems(heading, summaries))
    if len({found[index].first.study for index in chosen.values()}) > 1:
        heading = "these series are of different studies. Give each study's own folder:"
        raise InputError(list_problems(heading, [summaries[index] for index in chosen.values()]))
    return {name: found[index].file for name, index in chosen.items()}


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+|\*", text.casefold())  # T2* is not T2.


def _place(scans: Sequence[Sample | None]) -> Sample:
    """Each series' matrix from its voxels to the patient, and a number that those of one frame share.

    DICOM names its frames of reference. Other files share one if their headers make them overlap.
    """
    affines, boxes = {}, {}
    for index, scan in enumerate(scans):
        if scan is None:
            continue
        image = scan["image"]
        affines[index] = image.affine.numpy()
        if "world_affine" in image.meta:
            affines[index] = affine = np.asarray(image.meta["world_affine"]) @ source_indices(image)
            size = np.array(scan.get("size") or image.shape[1:])
            centre, reach = affine[:3] @ [*(size - 1) / 2, 1], np.abs(affine[:3, :3]) @ size / 2
            boxes[index] = image.meta.get("frame_of_reference"), centre, reach
    frames = DisjointSet(range(len(scans)))
    for (one, (uid, centre, reach)), (other, (its_uid, its_centre, its_reach)) in combinations(
        boxes.items(), 2
    ):
        if uid == its_uid if uid and its_uid else (np.abs(centre - its_centre) < reach + its_reach).all():
            frames.merge(one, other)
    return {"affines": list(affines.values()), "frames": [frames[index] for index in range(len(scans))]}
