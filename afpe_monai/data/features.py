"""A data set of a frozen backbone's features, each computed once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from monai.data import MetaTensor
from torch import Tensor, nn
from tqdm import tqdm

from afpe_monai.data.batches import scans_of
from afpe_monai.data.cases import Case
from afpe_monai.data.dataset import (
    AFFINES,
    MEMORY_BUDGET,
    CachedCases,
    Entry,
    Sample,
    image_of,
    load_entry,
    write_entry,
)
from afpe_monai.data.identity import scan_digest
from afpe_monai.data.series import CaseInputs
from afpe_monai.errors import InputError
from afpe_monai.files import cache_file, cache_root, digest_of
from afpe_monai.networks.ensemble import Ensemble
from afpe_monai.networks.slices import AFPESliceViT

FEATURE_FORMAT = 1  # Raise it whenever `AFPESliceViT.extract` changes its result.


class Stored(NamedTuple):
    """The file of one sample's features, and the voxel counts and geometry of its image."""

    path: Path
    size: tuple[int, ...]
    geometry: Entry


def with_cached_features(dataset: CachedCases, network: nn.Module, one_sample: bool = False) -> CachedCases:
    """`dataset` as the features of the frozen backbone of `network`, and as it is if that has none."""
    network = network.members[0] if isinstance(network, Ensemble) else network
    if not (isinstance(network, AFPESliceViT) and network.backbone.frozen):
        return dataset
    steps = dataset.reading.transforms, dataset.transform.transforms
    features = CachedFeatures(dataset.cases, *steps, network, inputs=dataset.inputs, one_sample=one_sample)
    features.quiet = dataset.quiet or bool(dataset.channel_counts)  # Checking it has warned already.
    return features


class CachedFeatures(CachedCases):
    """Gives features in place of each "image", with the affine and the "size" of that image.

    An entry is named after the very pixels that the backbone gets, and after its weights. So it serves any
    run that shows it the same pixels, whatever the file is called and whichever split it is in.

    Args:
        sampling: Must not be random, since it runs once for each case.
        network: With its backbone's final weights by the time that the first case is asked for.
        one_sample: Give one of a case's samples, such as its clips, at random.
        memory_budget: How many bytes of features stay in memory. No image does.
    """

    def __init__(
        self,
        cases: Sequence[Case],
        reading: Sequence[Callable],
        sampling: Sequence[Callable],
        network: AFPESliceViT,
        *,
        inputs: CaseInputs | None = None,
        one_sample: bool = False,
        memory_budget: int = MEMORY_BUDGET,
    ) -> None:
        super().__init__(cases, reading, sampling, inputs=inputs, memory_budget=0)
        self.network = network
        self.one_sample = one_sample
        self._stored: dict[int, dict[int | None, list[Stored]]] = {}
        self._features: dict[Path, Tensor] = {}
        self._feature_room = memory_budget

    def __getstate__(self) -> dict[str, Any]:
        network = None if len(self._stored) == len(self) else self.network
        return {**super().__getstate__(), "network": network, "_features": {}, "_feature_room": 0}

    def __getitem__(self, index: int) -> Sample | list[Sample]:
        case, results = self.cases[index], {}
        shared = {"id": case.id, "group": case.patient, "label": self._label(index)}
        for series, stored in self._locate(index).items():
            if self.one_sample and len(stored) > 1:
                stored = [stored[int(torch.randint(len(stored), ()))]]
            results[series] = [shared | {"image": self._load(each), "size": each.size} for each in stored]
        return self.inputs.join(case, results)

    def with_cases(self, cases: Sequence[Case], quiet: bool = False) -> "CachedFeatures":
        steps = self.reading.transforms, self.transform.transforms
        other = CachedFeatures(cases, *steps, self.network, inputs=self.inputs, memory_budget=0)
        other.quiet = quiet
        return other

    def prepare(self) -> None:
        for index in tqdm(range(len(self)), "Computing features", leave=False, delay=2, disable=None):
            self._locate(index)

    @cached_property
    def _feature_folder(self) -> Path:
        network = self.network
        inputs = network.grey_levels, network.to_planes, network.in_channels, network.plane_channels
        return cache_root() / "features" / digest_of(FEATURE_FORMAT, network.backbone.digest(), inputs)

    def _locate(self, index: int) -> dict[int | None, list[Stored]]:
        """By series, where the features of each of a case's samples are. Missing ones are computed."""
        if index not in self._stored:
            self._stored[index] = {
                case.series: [self._store(scan["image"]) for scan in scans_of([self._sample(index, part)])]
                for part, case in enumerate(self.parts(index))
            }
        return self._stored[index]

    def _store(self, image: MetaTensor) -> Stored:
        pixels = image.as_tensor().float().contiguous()
        path = cache_file(self._feature_folder, f"{digest_of(pixels.shape, scan_digest(pixels.numpy()))}.pt")
        if (entry := load_entry(path, mmap=False, verify=True)) is None:
            with torch.no_grad():
                extracted = self.network.extract(pixels[None].to(self.network.feature_mean.device))[0]
            entry = write_entry({"image": MetaTensor(extracted.cpu())}, path)
        if entry["image"].nbytes <= self._feature_room and path not in self._features:
            self._features[path] = entry["image"]
            self._feature_room -= entry["image"].nbytes
        affines = {key: image.meta[key].tolist() for key in AFFINES if key in image.meta}
        meta = {key: value for key, value in image.meta.items() if key not in affines}
        return Stored(path, tuple(pixels.shape[1:]), {"affines": affines, "meta": meta})

    def _load(self, stored: Stored) -> MetaTensor:
        if (features := self._features.get(stored.path)) is None:
            if (entry := load_entry(stored.path, mmap=True, verify=False)) is None:
                raise InputError(f"{stored.path} left the cache during the run. Go on with --resume True.")
            features = entry["image"]
        return image_of(stored.geometry | {"image": features})
