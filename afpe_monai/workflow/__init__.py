"""Training, predicting and evaluating. It exports what the bundles' JSON configs name."""

from afpe_monai.bundle.folder import Bundle
from afpe_monai.cardiac.ejection import BeatEjection, StackEjection
from afpe_monai.cardiac.studies import ApexUpd
from afpe_monai.networks.backbone import describe_backbone
from afpe_monai.networks.ensemble import ensemble
from afpe_monai.networks.positions import per_axis
from afpe_monai.workflow.configure import apply_scale_rule, configure, default_scales, thinned_size
from afpe_monai.workflow.datasets import dataset
from afpe_monai.workflow.distributed import join_processes, leave_processes
from afpe_monai.workflow.evaluation import evaluate
from afpe_monai.workflow.inference import Inference, find_inputs
from afpe_monai.workflow.optimization import Muon
from afpe_monai.workflow.segmenting import SegmentWindows

__all__ = [
    "ApexUpd",
    "BeatEjection",
    "Bundle",
    "Inference",
    "Muon",
    "SegmentWindows",
    "StackEjection",
    "apply_scale_rule",
    "configure",
    "dataset",
    "default_scales",
    "describe_backbone",
    "ensemble",
    "evaluate",
    "find_inputs",
    "join_processes",
    "leave_processes",
    "per_axis",
    "thinned_size",
]
