"""Dictionary transforms for the bundles' configs. Each works on the key "image"."""

from afpe_monai.data.transforms.augmentation import (
    RandBatchAffined,
    RandBatchBlurd,
    RandBatchIntensityd,
    RandBatchSliceStepd,
    RandBatchToned,
    RandBatchWarpd,
)
from afpe_monai.data.transforms.base import UnfitInput
from afpe_monai.data.transforms.cropping import CropToMaskd
from afpe_monai.data.transforms.loading import LoadScand, Standardized
from afpe_monai.data.transforms.resampling import (
    Clipsd,
    DropSlicesd,
    FitSized,
    RandClipd,
    RandCropd,
    RandDropSlicesd,
    ResampleFramesd,
)
from afpe_monai.data.transforms.scaling import WindowVolumed
from afpe_monai.data.transforms.shapes import (
    HullPointsd,
    MeasureFeretd,
    RandMirrorPointsd,
    SelectShaped,
    VoxelPointsd,
    WarnOfUnfamiliarShaped,
)
from afpe_monai.data.transforms.stacks import CropToMotiond, SplitPhasesd, ToStackd

__all__ = [
    "Clipsd",
    "CropToMaskd",
    "CropToMotiond",
    "DropSlicesd",
    "FitSized",
    "HullPointsd",
    "LoadScand",
    "MeasureFeretd",
    "RandBatchAffined",
    "RandBatchBlurd",
    "RandBatchIntensityd",
    "RandBatchSliceStepd",
    "RandBatchToned",
    "RandBatchWarpd",
    "RandClipd",
    "RandCropd",
    "RandDropSlicesd",
    "RandMirrorPointsd",
    "ResampleFramesd",
    "SelectShaped",
    "SplitPhasesd",
    "Standardized",
    "ToStackd",
    "UnfitInput",
    "VoxelPointsd",
    "WarnOfUnfamiliarShaped",
    "WindowVolumed",
]
