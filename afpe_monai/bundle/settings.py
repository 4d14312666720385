"""The settings of all bundles: each one's type, default and rules, declared once.

MONAI passes any value through, so that `--amp false` would be true. They are checked here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from afpe_monai.errors import InputError, unknown_name

Stage = Literal["training", "evaluation", "inference"]
# From the other settings, why one has no effect. Empty if it has one.
Condition = Callable[["Settings"], str]


@dataclass(frozen=True)
class Rules:
    """What holds for a setting, beside its type.

    Attributes:
        stages: The workflows that read it, as initials: training, evaluation, inference.
        general: Whether Python reads it, so that a config need not list it. Otherwise only `@name` does.
        unless: Why it may have no effect.
        form: "path", "columns" or "text" for what must stay as it was typed.
        weights: "fix" if trained weights need the value that they had, "hold" if they contain it.
        resume: How it may change when a run is resumed: "free", "same data", "may rise" or "with epochs".
        private: Whether `pack` resets it.
    """

    description: str
    stages: str = "tei"
    general: bool = True
    unless: Condition = lambda settings: ""
    form: str = ""
    weights: str = ""
    resume: str = ""
    private: bool = False


def _rising(pair: list[float]) -> list[float]:
    if not pair[0] < pair[1]:
        raise ValueError
    return pair


# These three import late, so that a command which needs no torch can check its options without it.
def _known_encoding(name: str) -> str:
    from afpe_monai.encodings import find_encoding

    find_encoding(name)
    return name


def _known_task(kind: str) -> str:
    from afpe_monai.tasks import find_task

    if find_task(kind).is_dense:
        raise InputError("task is for targets in a table. To segment, train segment_afpe on label maps.")
    return kind


def _available(device: Any) -> Any:
    import torch

    try:
        torch.empty(0, device=None if device == "auto" else device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"The device {device!r} is not available here. Use --device cpu.") from error
    return device


Flag = Annotated[bool, "True or False, with a capital"]
Count = Annotated[int, Field(gt=0), "a whole number above 0"]
Index = Annotated[int, Field(ge=0, lt=2**32), "a whole number from 0"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), "a number above 0"]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), "a number from 0"]
Share = Annotated[float, Field(gt=0, le=1), "a number above 0 and up to 1"]
Counts = Annotated[Count | Annotated[list[Count], Field(min_length=1)], "a whole number above 0, or a list"]
Lengths = Annotated[Positive | Annotated[list[Positive], Field(min_length=1)], "a number above 0, or a list"]
Text = Annotated[str, "text"]
Place = Annotated[Path, "a path"]
Auto = Literal["auto"]
if TYPE_CHECKING:  # `fit_config` puts in a number before any is used.
    CountOrAuto = Any
else:
    CountOrAuto = Auto | Count
Meaning = Literal["unknown", "negative", "positive"]
Scaling = Literal["auto", "hu", "hu+1024", "percentile", "as_is", "unit", "by_file"]
Range = Annotated[
    list[float], Field(min_length=2, max_length=2), AfterValidator(_rising), "two rising numbers"
]
Statistics = Annotated[
    list[NotNegative], Field(min_length=2, max_length=2), "a mean and a standard deviation"
]
TYPES = {"flag": Flag, "count": Count, "counts": Counts, "index": Index, "positive": Positive}


def _with_manifest(settings: "Settings") -> str:
    return "the manifest names the data" * bool(settings.manifest)


def _for_label_maps(settings: "Settings") -> str:
    return "this bundle does not segment" * (not settings.segments)


def _for_targets(settings: "Settings") -> str:
    return "this bundle's targets come from label maps" * (settings.segments or settings.scan_kind == "mask")


def _for_volumes(settings: "Settings") -> str:
    return "this bundle reads no volumes of intensities" * (settings.scan_kind != "volume")


def _for_learned_scales(settings: "Settings") -> str:
    return "learn_scales is off" * (not settings.learn_scales)


def _for_backbones(settings: "Settings") -> str:
    return "this config has no backbone; add pretrained.json" * (not settings.backbone)


def _while_frozen(settings: "Settings") -> str:
    return "the backbone is frozen" * (settings.train_blocks == 0)


def _setting(default: Any, description: str, **rules: Any) -> Any:
    field = Field(default)
    field.metadata.append(Rules(description, **rules))
    return field


def _part(description: str, **rules: Any) -> Any:
    """A setting that a config has only if its network or transforms refer to it."""
    return _setting(None, description, general=False, **rules)


class Data(BaseModel):
    dataset_dir: Place | list[Path] | None = _setting(
        None,
        "A published data set's folder. For inference, the files and folders to predict.",
        form="path",
        private=True,
        resume="same data",
    )
    dataset: Any = _setting(
        None, "Which MedMNIST file or NIH table (`nih-14`) to read", stages="te", unless=_with_manifest
    )
    download: Flag = _setting(
        False,
        "Fetch a missing MedMNIST file, and check its md5",
        stages="te",
        unless=_with_manifest,
        resume="free",
        private=True,
    )
    download_url: Text | None = _setting(
        None,
        "A mirror's address, with `{name}` for the file's stem",
        stages="te",
        unless=_with_manifest,
        resume="free",
        private=True,
    )
    manifest: Place | None = _setting(
        None,
        "A table of [your own data](data.md)",
        stages="te",
        form="path",
        private=True,
        resume="same data",
    )
    data_licence: Text | None = _setting(
        None, "The terms of the training data, which then bind the weights", stages="t", form="text"
    )
    patient_column: Any = _setting(
        None, "[What says whose scan a case is](data.md#patients)", stages="te", form="columns"
    )
    targets: Any = _setting(
        None,
        "The manifest's columns to predict, or which of NIH's findings",
        stages="te",
        form="columns",
        unless=_for_targets,
    )
    channels: Any = _setting(
        None, "The manifest's columns that hold a case's images, in order", form="columns"
    )
    series: Any = _setting(
        None,
        "The manifest's columns that hold [a case's series](data.md#series), each on its own grid",
        form="columns",
        weights="fix",
        unless=_for_targets,
    )
    covariates: Any = _setting(
        None,
        "The manifest's columns that [the network reads beside the scans](data.md#covariates)",
        form="columns",
        weights="fix",
        unless=_for_targets,
    )
    segmented: Place | None = _setting(
        None,
        "A segmenter's `predictions.csv`, which [adds masks and sizes](data.md#from-a-segmenter)",
        stages="te",
        form="path",
        private=True,
        resume="same data",
        unless=_for_targets,
    )
    task: Annotated[str, AfterValidator(_known_task), "a task's name"] | None = _setting(
        None,
        "`multiclass`, `multilabel` or `regression`, where the labels leave doubt; or "
        "[your own](../extend.md#a-task)",
        stages="t",
        unless=_for_targets,
    )
    blank: Meaning | None = _setting(
        None, "What an empty cell means among findings", stages="te", unless=_for_targets
    )
    uncertain: Meaning | None = _setting(
        None, "What −1 means among findings", stages="te", unless=_for_targets
    )
    structures: Annotated[dict | list, "names with their values, or a list of names"] | None = _setting(
        None,
        "[The structures to segment](data.md#labels). In evaluation, their values in these label maps.",
        stages="te",
        unless=_for_label_maps,
    )
    unlabelled: Annotated[int, "a whole number"] | None = _setting(
        None,
        "The value of voxels that nobody labelled. They count neither in the loss nor in a score.",
        stages="te",
        unless=_for_label_maps,
    )
    split_seed: Index = _setting(0, "Seeds the split of data that brings none", stages="te")
    fold: Annotated[dict, "`by` and `index`"] | None = _setting(
        None, "Which fold is the test split. `crossval` and `study` set it.", stages="te"
    )
    phantoms: Count = _setting(
        100,
        "How many phantoms to generate without data",
        stages="te",
        unless=lambda settings: "real data is named" * bool(settings.manifest or settings.dataset_dir),
    )
    mask: Place | None = _setting(
        None, "A label map of the one input volume", stages="i", form="path", private=True
    )


class Preprocessing(BaseModel):
    scan_kind: Literal["volume", "radiograph", "video", "mask", "image"] = _setting(
        "volume", "What the bundle reads. A segmentation takes it from the data.", weights="fix"
    )
    spacing: Lengths | None = _setting(None, "[mm per voxel](preprocessing.md), for files that state none")
    axes: Text | None = _setting(
        None, "Where the axes of a NumPy file point, such as `LPS` or `SPL`", unless=_for_volumes
    )
    intensity: Scaling | list[Scaling] = _setting(
        "auto",
        "How [values are scaled](preprocessing.md#intensity): one way, or one for each channel or series",
        unless=_for_volumes,
    )
    window: Annotated[Auto | Range, "two rising numbers, or auto"] = _setting(
        "auto", "The CT window in HU", unless=_for_volumes
    )
    value_range: Any = _setting(
        None, "What the training scans' values were. Training sets it.", unless=_for_volumes
    )
    categories: Any = _setting(
        None,
        "Those of each covariate. Training sets it.",
        weights="fix",
        resume="same data",
        unless=_for_targets,
    )
    cropped: Flag | None = _setting(
        None,
        "Whether every case had a mask, so that one without gets no number. Training sets it.",
        resume="same data",
        unless=_for_volumes,
    )
    colour: Auto | Flag = _setting(
        "auto", "Keep red, green and blue, and not brightness alone", weights="fix"
    )
    slice_axis: Any = _setting(
        "auto",
        "Which axis a backbone's or a series' slices lie across",
        weights="fix",
        unless=lambda settings: "" if settings.series else _for_backbones(settings),
    )
    widest_mm: Positive | None = _part(
        "A volume without a mask that is wider is no single object, and gets no number"
    )
    image_size: Auto | Counts = _part(
        "Voxels along each spatial axis. In a segmentation, those of a training crop."
    )
    enlarge: Flag | list[Flag] = _part(
        "Stretch axes that are shorter than `image_size`: all, or those marked"
    )
    pixel_size: Auto | Positive | None = _part(
        "mm per pixel within a slice, as the network sees it. With None, slices get `image_size`.",
        weights="fix",
    )
    slices: CountOrAuto = _part("Slices in a training crop of a volume")
    normalization: Auto | Literal["scan"] | Statistics = _part(
        "The mean and standard deviation for a segmenter's values of 0 to 255, or `scan` for each scan's own",
        weights="fix",
    )
    anisotropy: Count = _part("Keep every n-th slice of the last axis, and widen the spacing to match")
    frame_rate: Positive | None = _part("Resample videos to this many frames a second")
    frames: Count = _part("Frames in a clip")
    stride: Count = _part("Frames from one frame of a clip to the next")
    clips: Count = _part("How many clips of a video are averaged for its prediction")


class Network(BaseModel):
    encoding: Annotated[str, AfterValidator(_known_encoding), "an encoding's name"] = _part(
        "[The encoding](networks.md), or [your own](../extend.md#an-encoding)", weights="fix"
    )
    coordinates: Literal["normalized", "physical"] = _part(
        "Positions from 0 to 1, or [in mm and seconds](networks.md#physical-coordinates)", weights="fix"
    )
    scales: Any = _part(
        "The encoding's scale on each axis, as numbers or as lengths",
        weights="hold",
        unless=lambda settings: "the scales come with finetune_from" * bool(settings.finetune_from),
    )
    temperature: Positive = _part(
        "SPE's temperature",
        weights="hold",
        unless=lambda settings: "only SPE has a temperature" * (settings.encoding != "spe"),
    )
    learn_scales: Flag = _part("Train the scales", stages="t")
    tied_axes: Annotated[list, "a list of axes, as in [0,1]"] = _part(
        "Axes that share one learned or searched scale", stages="t", unless=_for_learned_scales
    )
    patch_size: Counts = _part("Voxels per patch, for all axes or for each", weights="fix")
    features: Auto | Annotated[list[Count], Field(min_length=2), "a list of two or more whole numbers"] = (
        _part("The segmenter's channels at each level", weights="fix")
    )
    slice_step: Auto | Positive = _part(
        "The usual mm between training slices, which bounds the kernels' reach", weights="fix"
    )
    backbone: Any = _part(
        "[The pretrained model](networks.md#the-pretrained-backbone): a hub name or a folder",
        stages="t",
        form="text",
        private=True,
        resume="same data",
    )
    train_blocks: Index = _part(
        "How many of the backbone's last blocks learn. With 0 it is frozen, and its features are cached.",
        stages="t",
    )
    num_channels: Count = _setting(1, "The network's input channels. Training sets it.", resume="same data")
    spatial_dims: Literal[2, 3] = _part("2 for images and 3 for volumes. Training sets it.", weights="fix")
    num_outputs: Count = _setting(1, "The network's outputs. Training sets it.", resume="same data")
    finetune_from: Any = _setting(
        None,
        "A bundle to start from, with the same network. The settings that its weights fix come with it, and "
        "so does its head for the outputs that it has.",
        stages="t",
        form="text",
        private=True,
    )


class Training(BaseModel):
    epochs: Count = _setting(
        100,
        "Passes over the training cases. Raising it on resume also stretches the schedule.",
        stages="t",
        resume="may rise",
    )
    steps: Count | None = _setting(
        None,
        "Optimiser steps, in place of `epochs`. They are rounded up to whole epochs.",
        stages="t",
        resume="may rise",
    )
    batch_size: CountOrAuto = _setting(32, "Cases or crops in a step, in each process", stages="t")
    samples_at_once: Count | None = _setting(
        None, "Split each batch into passes of at most this many, to save memory", stages="t"
    )
    learning_rate: Positive = _setting(1e-3, "The peak of the schedule", stages="t")
    scale_learning_rate: Positive = _setting(
        0.03, "The same for learned scales", stages="t", unless=_for_learned_scales
    )
    backbone_learning_rate: Positive = _setting(
        2e-5,
        "The same for the backbone's blocks",
        stages="t",
        unless=lambda settings: _for_backbones(settings) or _while_frozen(settings),
    )
    warmup: NotNegative = _setting(
        0.1, "For how many epochs the learning rate rises. Under 1, for which share of them.", stages="t"
    )
    decay: Literal["cosine", "linear"] | Share = _setting(
        "cosine",
        "How the rate then falls: to zero (`linear` over the last 70%), or by this factor in each epoch",
        stages="t",
    )
    weight_decay: NotNegative = _setting(0.05, "The optimiser's weight decay", stages="t")
    class_weights: Literal["balanced"] | list[Positive] | None = _setting(
        None,
        "[How much each class counts](runs.md#rare-classes) in the loss",
        stages="t",
        unless=_for_targets,
    )
    match_targets: Flag = _setting(
        True, "Start the head at the targets' spread, or at each finding's prevalence", stages="t"
    )
    max_grad_norm: Positive | None = _setting(1.0, "Clip the gradient to this norm", stages="t")
    train_tokens: Count | None = _part(
        "Keep only this many random patches of each training image", stages="t"
    )
    max_slice_step: Count = _part(
        "While training, also thin the slices by a random step up to this", stages="t", unless=_while_frozen
    )
    average_epochs: NotNegative = _setting(
        0, "Score and keep an exponential moving average (EMA) over about this many epochs", stages="t"
    )
    val_interval: CountOrAuto = _setting(
        1,
        "Epochs between validations. `auto` is a fifth of the run, as in a shortened one unless you type it.",
        stages="t",
        resume="with epochs",
    )
    key_metric: Text | None = _setting(
        None, "[The metric](scores.md#metrics) that picks the best epoch", stages="t", form="text"
    )
    seed: Index = _setting(
        0, "Seeds the weights, the encoding, the augmentation and the bootstrap", stages="te"
    )


class Running(BaseModel):
    bundle_root: Place | str = _setting(
        ".", "The bundle's folder. By default the one that holds the config.", form="path", private=True
    )
    output_dir: Place | None = _setting(None, "Where the new bundle, or the results, go", form="path")
    overwrite: Flag = _setting(False, "Replace a run or results in `output_dir`")
    resume: Flag = _setting(False, "Go on with the run in `output_dir`", stages="t")
    device: Annotated[Any, AfterValidator(_available)] = _setting(
        "auto", "Such as `cpu`, `cuda:1` or `mps`. `auto` takes a CUDA GPU if there is one.", resume="free"
    )
    amp: Flag | Literal["auto", "always"] = _setting(
        "auto", "[Train in 16 bits](runs.md#precision)", stages="t", resume="free"
    )
    num_workers: Index = _setting(
        0,
        "Processes that load the data. Random crops and clips depend on their number.",
        stages="te",
        resume="free",
    )


class Evaluation(BaseModel):
    split: Literal["train", "val", "test", "all"] = _setting("test", "Which cases to score", stages="e")
    calibration_temperature: Auto | Positive = _setting(
        "auto",
        "Divides the logits of classes, in `pred_*` and in exports. `auto` "
        "[fits it on validation](scores.md#calibration).",
        unless=_for_targets,
        resume="free",
    )
    sensitivity: Share | None = _setting(
        None,
        "What each class's [threshold](scores.md#thresholds) is to reach on validation. With None it "
        "maximises Youden's index.",
        unless=_for_targets,
        resume="free",
    )
    subgroups: Any = _setting(
        None,
        "Columns of the manifest to give [the main metric by](scores.md#subgroups)",
        stages="e",
        form="columns",
    )
    largest_piece: Literal["auto", "together"] | Flag | Annotated[list, "a list of names"] = _setting(
        "auto",
        "Keep only the largest connected component of all structures, of none, or of those named. `auto` "
        "does where that helps on validation, and never where a training label has several. `together` "
        "takes all structures as one, such as a heart.",
        unless=_for_label_maps,
    )
    surface_tolerance: Positive = _setting(
        2,
        "How far surface Dice lets a border lie from the true one, in mm or pixels",
        stages="te",
        unless=_for_label_maps,
    )
    segmentations: Auto | Place | None = _setting(
        "auto",
        "The folder for the label maps, or None for none. `auto` is `segmentations` in `output_dir`.",
        stages="ei",
        form="path",
        unless=_for_label_maps,
    )
    probabilities: Flag = _setting(
        False,
        "Also give [each class's probabilities](predicting.md#probabilities) in each voxel",
        stages="i",
        unless=_for_label_maps,
    )
    resamples: Count = _setting(1000, "Bootstrap resamples", stages="e")
    report: Flag = _setting(True, "Write the HTML report", stages="e")


GROUPS: tuple[type[BaseModel], ...] = (Data, Preprocessing, Network, Training, Running, Evaluation)


class Settings(Data, Preprocessing, Network, Training, Running, Evaluation):
    """A config's settings, with their expressions evaluated. One that its bundle lacks is `None`."""

    segments: bool = False


FIELDS = {name: field for group in GROUPS for name, field in group.model_fields.items()}
RULES = {name: next(each for each in field.metadata if type(each) is Rules) for name, field in FIELDS.items()}


def settings_with(rule: str, *values: Any) -> tuple[str, ...]:
    """The settings that have `rule`, with one of `values` if any are given."""
    return tuple(
        name
        for name, rules in RULES.items()
        if (own := getattr(rules, rule)) and (not values or own in values)
    )


PATHS = settings_with("form", "path")
COLUMNS = settings_with("form", "columns")
# What a model reads beside one scan. A config without them is for a model that reads nothing else.
CASE_INPUTS = ("series", "covariates", "categories")
# These change where and how fast a run goes, but not what it is.
INCIDENTAL = settings_with("resume", "free")


def defaults(stage: Stage) -> dict[str, Any]:
    """The general settings of a workflow. Evaluation follows train.json, and so has those of training too."""
    initials = {stage[0], "t"} if stage == "evaluation" else {stage[0]}
    return {
        name: FIELDS[name].default for name in settings_with("general") if initials & set(RULES[name].stages)
    }


def check_values(values: Mapping[str, Any]) -> None:
    for name in values.keys() & FIELDS.keys():
        check_value(name, values[name])


def check_value(name: str, value: Any) -> None:
    if name not in PATHS:  # `resolve` has made them paths
        _check(name, value, annotation_of(name))


def check_as(kind: str, **values: Any) -> None:
    """Check values that are no settings, such as a command's options, against one of `TYPES`."""
    for name, value in values.items():
        _check(name, value, TYPES[kind])


@cache
def annotation_of(name: str) -> Any:
    field = FIELDS[name]
    return Annotated[field.annotation, *field.metadata]


def in_words(annotation: Any) -> str:
    """What a value of this type must be. Empty where anything goes."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return next((each for each in arguments if isinstance(each, str)), "") or in_words(arguments[0])
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin is list:
        return "a list of those"
    return ", or ".join(map(in_words, arguments)) if arguments else "None" * (annotation is type(None))


def _check(name: str, value: Any, annotation: Any) -> None:
    try:
        _adapter(annotation).validate_python(list(value) if isinstance(value, tuple) else value)
    except ValidationError as error:
        if isinstance(cause := error.errors()[0].get("ctx", {}).get("error"), InputError):
            raise cause from None
        if get_origin(choices := get_args(annotation)[0]) is Literal:
            raise unknown_name(name, value, map(str, get_args(choices))) from None
        raise InputError(f"{name} must be {in_words(annotation)}; got {value!r}.") from None


@cache
def _adapter(annotation: Any) -> TypeAdapter:
    return TypeAdapter(annotation, config=ConfigDict(strict=True))
