"""Files, data sets and the transforms between them and a network."""

from afpe_monai.data.batches import collate
from afpe_monai.data.cohorts import load_cohort
from afpe_monai.data.dataset import CachedCases, ReadableCases
from afpe_monai.data.features import cached_features
from afpe_monai.data.feret import feret_diameters
from afpe_monai.data.inputs import find_cases
from afpe_monai.data.intensity import choose_intensity
from afpe_monai.data.resolution import choose_pixel_size
from afpe_monai.data.sources.label_maps import load_label_maps
from afpe_monai.data.sources.medmnist import edge_length

__all__ = [
    "CachedCases",
    "ReadableCases",
    "cached_features",
    "choose_intensity",
    "choose_pixel_size",
    "collate",
    "edge_length",
    "feret_diameters",
    "find_cases",
    "load_cohort",
    "load_label_maps",
]
