"""Dictionary transforms for the bundles' configs. Each works on the key "image"."""

from afpe_monai.data.transforms.augmentation import (
    RandBatchAdjustContrastd,
    RandBatchAffined,
    RandBatchBlurd,
    RandBatchIntensityd,
    RandBatchSliceStepd,
    RandBatchWarpd,
)
from afpe_monai.data.transforms.base import UnfitInput
from afpe_monai.data.transforms.loading import LoadScand, NormalizeIntensityd
from afpe_monai.data.transforms.resampling import (
    Clipsd,
    CropToMaskd,
    DropSlicesd,
    RandClipd,
    RandCropd,
    RandDropSlicesd,
    ResampleFramesd,
    Resized,
)
from afpe_monai.data.transforms.scaling import WindowVolumed
from afpe_monai.data.transforms.shapes import (
    CheckShapeRanged,
    HullPointsd,
    MeasureFeretd,
    RandMirrorPointsd,
    SelectShaped,
    VoxelPointsd,
)
from afpe_monai.data.transforms.stacks import CropToMotiond, SplitPhasesd, ToStackd

__all__ = [
    "CheckShapeRanged",
    "Clipsd",
    "CropToMaskd",
    "CropToMotiond",
    "DropSlicesd",
    "HullPointsd",
    "LoadScand",
    "MeasureFeretd",
    "NormalizeIntensityd",
    "RandBatchAdjustContrastd",
    "RandBatchAffined",
    "RandBatchBlurd",
    "RandBatchIntensityd",
    "RandBatchSliceStepd",
    "RandBatchWarpd",
    "RandClipd",
    "RandCropd",
    "RandDropSlicesd",
    "RandMirrorPointsd",
    "ResampleFramesd",
    "Resized",
    "SelectShaped",
    "SplitPhasesd",
    "ToStackd",
    "UnfitInput",
    "VoxelPointsd",
    "WindowVolumed",
]
