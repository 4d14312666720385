"""The way back from an array that was turned or cropped to the one that its file stores."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from nibabel import affines, orientations

# For each stored axis, its new place, and -1 if it is flipped, as nibabel's `apply_orientation` takes it.
Turn = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class SourceGrid:
    """The stored array's shape, and the 4 x 4 matrix that takes an index of the result to its own."""

    shape: tuple[int, ...]
    to_stored: np.ndarray = field(default_factory=lambda: np.eye(4))

    @classmethod
    def turned(cls, shape: Sequence[int], turn: Turn | np.ndarray) -> "SourceGrid":
        rows = [*np.asarray(turn), (2, 1)][:3]
        return cls(tuple(shape), orientations.inv_ornt_aff(np.array(rows), (*shape, 1)[:3]))

    def cropped(self, start: Sequence[int]) -> "SourceGrid":
        return SourceGrid(self.shape, self.to_stored @ affines.from_matvec(np.eye(3), np.array(start)))
