"""A label for every voxel."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from afpe_monai.tasks.base import Direction, Scorer, Task, mean_scorer

# Inside the workflow a label map holds 0 for background, each class's index from 1, and this.
UNLABELLED = 255
MAX_STRUCTURES = UNLABELLED - 1
BACKGROUND = "background"
UNITS = ("ml", "mm2", "px")
CASE_METRICS = ("dice", "surfacedice", "hd95")
LESION_COUNTS = ("found", "missed", "false")
_CERTAIN = 30.0  # A logit that leaves the others no probability in float32.
_LEAST_PROBABILITY = 1e-20  # Keeps a logarithm and its gradient finite.

Groups = tuple[tuple[int, ...], ...]  # of class indices


@dataclass(frozen=True)
class Segmentation(Task):
    """Structures in a label map. A case's target and prediction are the size of each.

    The network gives each voxel one class. Unless structures overlap, each of them is one class. Otherwise a
    class is the voxels that lie in the same structures, and a structure is a union of classes.

    Attributes:
        values: Each class's value in the files.
        unlabelled: The value of voxels that nobody labelled, which count neither in the loss nor in a score.
        unit: Of the sizes: "ml" for volumes, and "mm2" or "px" for images.
        aliases: Further values, each with the one of `values` that it stands for.
        regions: Each structure's classes, if any overlap.
        mixtures: Classes that some case's labels do not tell apart, since it leaves a structure unlabelled.
            In training they have the labels that follow the last class, those with the background last.
    """

    values: tuple[int, ...] = ()
    unlabelled: int | None = None
    unit: str = "ml"
    aliases: tuple[tuple[int, int], ...] = ()
    regions: Groups = ()
    mixtures: Groups = field(default=(), compare=False)  # They belong to the data, and are not stored.

    kind = "segmentation"
    metrics: ClassVar[Mapping[str, Direction]] = {
        "dice": "higher",
        "surfacedice": "higher",
        "hd95": "lower",
        "mae": "lower",
    }
    figures = ("structures", "scatter")
    unscorable = "no case has it"
    is_dense = True

    @classmethod
    def restore(cls, channels: Sequence[str], options: Mapping[str, Any]) -> Self:
        aliases = tuple((alias, value) for alias, value in options.get("aliases", ()))
        names = tuple(name.strip() for name in options.get("structures", channels[1:]))
        regions = tuple(map(tuple, options.get("regions", ())))
        return cls(names, tuple(options["values"]), options["unlabelled"], options["unit"], aliases, regions)

    @property
    def options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "values": list(self.values),
            "unlabelled": self.unlabelled,
            "unit": self.unit,
        }
        if self.aliases:
            options["aliases"] = list(map(list, self.aliases))
        if self.regions:
            options |= {"structures": list(self.outputs), "regions": list(map(list, self.regions))}
        return options

    @property
    def spatial_dims(self) -> int:
        return 3 if self.unit == "ml" else 2

    @property
    def channels(self) -> tuple[str, ...]:
        return (BACKGROUND, *(map(self._class_name, self.owners[1:]) if self.regions else self.outputs))

    @property
    def members(self) -> Groups:
        """Each structure's classes."""
        return self.regions or tuple((index,) for index in range(1, len(self.outputs) + 1))

    @property
    def owners(self) -> tuple[frozenset[int], ...]:
        """For each class, from the background on, the places in `outputs` of the structures that have it."""
        return _owners(self.members)

    @property
    def last_foreground(self) -> int:
        """The highest label of training that is surely a structure."""
        return len(self.channels) - 1 + sum(0 not in mixture for mixture in self.mixtures)

    def class_within(self, structures: Collection[int], unknown: Collection[int] = ()) -> int | None:
        """The class that lies in these structures and in the fewest others, if there is just one.

        Of several that only `unknown` structures tell apart, it is the one in the fewest.
        """
        owners, known = self.owners, set(range(len(self.outputs))) - set(unknown)
        fitting = [index for index, own in enumerate(owners) if own.issuperset(structures)]
        least = [one for one in fitting if all(owners[one] & known <= owners[other] for other in fitting)]
        return min(least, key=lambda index: len(owners[index]), default=None)

    def told_apart(self, unknown: Collection[int]) -> Groups:
        """The classes as labels without the `unknown` structures group them, the outermost first in each."""
        groups: dict[frozenset[int], list[int]] = {}
        for index, own in sorted(enumerate(self.owners), key=lambda pair: len(pair[1])):
            groups.setdefault(own.difference(unknown), []).append(index)
        return tuple(map(tuple, groups.values()))

    def training_labels(self, unknown: Collection[int]) -> np.ndarray:
        """A look-up table from classes to the labels of a case that has these structures unlabelled."""
        labels = np.arange(UNLABELLED + 1, dtype=np.uint8)
        for group in self.told_apart(unknown):
            if len(group) > 1:
                labels[list(group)] = len(self.channels) + self.mixtures.index(group)
        return labels

    def _class_name(self, owners: frozenset[int]) -> str:
        """Such as "core without enhancing"."""
        members = [set(own) for own in self.members]
        inner = [one for one in sorted(owners) if not any(members[other] < members[one] for other in owners)]
        common = set.intersection(*(members[one] for one in inner))
        cut = [one for one, own in enumerate(members) if own & common and one not in owners]
        outer = [one for one in cut if not any(members[one] < members[other] for other in cut)]
        name = " and ".join(self.outputs[one] for one in inner)
        return f"{name} without {' or '.join(self.outputs[one] for one in outer)}" if outer else name

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(f"{name}_{self.unit}" for name in self.outputs)

    def strata(self, targets: np.ndarray) -> list[str]:
        """The rarest structure of each case."""
        present = targets > 0
        by_rarity = sorted(range(len(self.outputs)), key=lambda i: (present[:, i].sum(), self.outputs[i]))
        return [next((self.outputs[i] for i in by_rarity if case[i]), BACKGROUND) for case in present]

    def varies(self, targets: np.ndarray) -> np.ndarray:
        return np.logical_or.reduce(targets > 0, axis=0)

    def losses(self, output: Tensor, target: Tensor) -> Tensor:
        regions = _marks(self.regions, output.shape[1], output.device) if self.regions else None
        return dice_cross_entropy(*self.marginal(output, target), regions)

    def marginal(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Give a voxel of a mixture its first class, with the probability of all of them.

        That makes any loss on a softmax the marginal loss of Shi et al. (2021).
        """
        if not self.mixtures:
            return output, target
        firsts, allowed = _mixture_tables(self.mixtures, output.shape[1], output.device)
        target = target.long()
        first, allowed = firsts[target], allowed[:, target[:, 0]].movedim(0, 1).contiguous()
        classes = torch.arange(output.shape[1], device=output.device).view(-1, *[1] * (output.dim() - 2))
        probabilities = output.float().softmax(dim=1)  # A masked `logsumexp` takes over twice as long.
        total = (probabilities * allowed).sum(dim=1, keepdim=True)
        merged = probabilities * (1 - allowed) + total * (first == classes).float()
        return (merged + _LEAST_PROBABILITY).log(), first

    def describe(self, values: np.ndarray) -> str:
        sizes = zip(self.outputs, values, strict=True)
        return ", ".join(f"{name} {size:.4g} {self.unit}" for name, size in sizes)

    def summarize(self, targets: np.ndarray) -> list[str]:
        return [str(count) for count in (targets > 0).sum(axis=0)]

    def output_scorer(self, predicted: np.ndarray, true: np.ndarray, **measures: np.ndarray) -> Scorer:
        scores = {name: measures.get(name, np.full(len(true), np.nan)) for name in CASE_METRICS}
        known = {name: np.where(np.isnan(true), np.nan, values) for name, values in scores.items()}
        return mean_scorer(known | {"mae": np.abs(predicted - true)})

    @property
    def headline(self) -> list[str]:
        return list(CASE_METRICS)


@lru_cache
def _owners(members: Groups) -> tuple[frozenset[int], ...]:
    return tuple(
        frozenset(place for place, own in enumerate(members) if index in own)
        for index in range(max(map(max, members), default=0) + 1)
    )


@lru_cache  # A training step must not copy from the host.
def _marks(groups: Groups, classes: int, device: torch.device) -> Tensor:
    return torch.tensor([[index in group for index in range(classes)] for group in groups]).float().to(device)


@lru_cache
def _mixture_tables(mixtures: Groups, classes: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each label, its first class, and which classes it allows, as `(classes, labels)`."""
    groups = (*((index,) for index in range(classes)), *mixtures)
    groups += ((UNLABELLED,),) * (UNLABELLED + 1 - len(groups))
    firsts = torch.tensor([group[0] for group in groups], dtype=torch.uint8)
    return firsts.to(device), _marks(groups, classes, device).T.contiguous()


def without_unlabelled(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Make unlabelled voxels background that is predicted with certainty, which costs nothing in any loss."""
    unlabelled = target == UNLABELLED
    certain = output.new_zeros(output.shape[1], *[1] * (output.dim() - 2))
    certain[0] = _CERTAIN
    return certain.where(unlabelled, output), target.masked_fill(unlabelled, 0).long()


def dice_cross_entropy(logits: Tensor, label: Tensor, regions: Tensor | None = None) -> Tensor:
    """Cross-entropy plus the structures' soft Dice loss over the whole batch, as in nnU-Net.

    It reads nothing back to the host.

    Args:
        logits: `(batch, classes, *axes)`, with the background first.
        label: Class indices, `(batch, 1, *axes)`. Voxels that are `UNLABELLED` count in neither term.
        regions: `(structures, classes)`, with 1 for each structure's classes. By default each is one class.
    """
    # Slices come first in memory, so this order needs the least copying.
    log_probabilities = logits.movedim(-1, 2).flatten(2).float().log_softmax(1)
    label = label.movedim(-1, 2).flatten(2)
    truth = (label == torch.arange(logits.shape[1], device=label.device)[:, None]).float()
    probabilities = log_probabilities.exp() * (label != UNLABELLED)
    overlaps, claims, sizes = (
        (probabilities * truth).sum((0, 2)),
        probabilities.sum((0, 2)),
        truth.sum((0, 2)),
    )
    if regions is None:
        dice = ((2 * overlaps + 1) / (claims + sizes + 1))[1:]
    else:
        overlaps = ((regions @ probabilities) * (regions @ truth)).sum((0, 2))
        dice = (2 * overlaps + 1) / (regions @ (claims + sizes) + 1)
    return 1 - dice.mean() - (log_probabilities * truth).sum() / sizes.sum().clamp(min=1)
