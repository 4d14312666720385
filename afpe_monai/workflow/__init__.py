"""What the bundles' JSON configs name."""

from afpe_monai.bundle.decisions import read_decisions
from afpe_monai.bundle.folder import Bundle
from afpe_monai.bundle.weights import load_weights
from afpe_monai.networks.ensemble import ensemble
from afpe_monai.networks.hub import describe_backbone
from afpe_monai.networks.patches import per_axis
from afpe_monai.networks.plain import adapt
from afpe_monai.workflow.checkpoint import Checkpoint, WeightsLoader
from afpe_monai.workflow.configure import configure
from afpe_monai.workflow.distributed import join_processes, leave_processes, parallel, shard, shuffled_shard
from afpe_monai.workflow.ejection import BeatEjection, StackEjection
from afpe_monai.workflow.fitting import fit_to_data
from afpe_monai.workflow.history import BestModel, History
from afpe_monai.workflow.optimization import (
    AverageWeights,
    ClipGradients,
    Schedule,
    SeedEpochs,
    parameter_groups,
    split_batch,
)
from afpe_monai.workflow.precision import AutocastInferer
from afpe_monai.workflow.pretrained import standardize_features
from afpe_monai.workflow.results import EvaluationWriter, PredictionWriter
from afpe_monai.workflow.resuming import saved_split
from afpe_monai.workflow.run import TrainingRun
from afpe_monai.workflow.scales import apply_scale_rule, default_scales
from afpe_monai.workflow.scoring import CollectPredictions
from afpe_monai.workflow.segmenting import CollectSegmentations
from afpe_monai.workflow.steps import PrepareBatch, TaskLoss, ToPredictiond
from afpe_monai.workflow.windows import PrepareStack, SegmentWindows

__all__ = [
    "AutocastInferer",
    "AverageWeights",
    "BeatEjection",
    "BestModel",
    "Bundle",
    "Checkpoint",
    "ClipGradients",
    "CollectPredictions",
    "CollectSegmentations",
    "EvaluationWriter",
    "History",
    "PredictionWriter",
    "PrepareBatch",
    "PrepareStack",
    "Schedule",
    "SeedEpochs",
    "SegmentWindows",
    "StackEjection",
    "TaskLoss",
    "ToPredictiond",
    "TrainingRun",
    "WeightsLoader",
    "adapt",
    "apply_scale_rule",
    "configure",
    "default_scales",
    "describe_backbone",
    "ensemble",
    "fit_to_data",
    "join_processes",
    "leave_processes",
    "load_weights",
    "parallel",
    "parameter_groups",
    "per_axis",
    "read_decisions",
    "saved_split",
    "shard",
    "shuffled_shard",
    "split_batch",
    "standardize_features",
]
