"""`afpe-monai plan`: measure a data set, and write a whole recipe for it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from monai.transforms import Compose

from afpe_monai.bundle.derive import segments
from afpe_monai.bundle.folder import Bundle, shipped_bundles
from afpe_monai.bundle.references import as_json, as_plain_text
from afpe_monai.bundle.resolve import Resolved, find_overlay, resolve, warn_of_idle
from afpe_monai.bundle.settings import COLUMNS
from afpe_monai.data.cases import Cohort
from afpe_monai.data.cohorts import read_cases
from afpe_monai.data.intensity import decide_intensity
from afpe_monai.data.resolution import measure_stacks
from afpe_monai.data.scans import RADIOGRAPH, VIDEO, VOLUME, ScanType, scan_type
from afpe_monai.data.sources.columns import find_image_columns, names_label_maps
from afpe_monai.data.sources.label_maps import LISTS
from afpe_monai.data.sources.registry import sources_in
from afpe_monai.data.transforms import FitSized
from afpe_monai.errors import InputError
from afpe_monai.experiments.measurements import Measurements, measure, time_frozen, time_step
from afpe_monai.experiments.proposal import Proposal, add_time, propose_geometry, propose_schedule
from afpe_monai.experiments.stack_proposal import propose_crops, propose_length, propose_pictures
from afpe_monai.files import read_json, write_json
from afpe_monai.networks.hub import describe_backbone
from afpe_monai.terminal import bundle_command

DATA_SETTINGS = ("dataset_dir", "manifest")
ALWAYS_PROPOSED = ("encoding", "coordinates", "scales")
BACKBONE_SETTINGS = ("backbone", "train_blocks", "backbone_learning_rate", "colour")
BUNDLE_FOR = {VOLUME: "organ3d_afpe", VIDEO: "echonet_afpe", RADIOGRAPH: "chestx_afpe"}
# The paper's radiograph and video networks learned from 78,000 and 7,500 cases.
SMALL_DATA_SET = 5000
TRIED_CASES = 5
SEGMENTER = "segment_afpe"


class Draft(NamedTuple):
    """A proposed overlay, and the config that it gives."""

    overlay: dict[str, Any]
    recipe: Resolved
    scan: ScanType
    measured: Measurements


def plan(bundle: str | None, output: Path, **settings: Any) -> str:
    """Write the recipe to `output` as a config overlay, and return the measurements and reasons."""
    data = _check_request(output, settings)
    asked = {name: settings.pop(name) for name in BACKBONE_SETTINGS if name in settings}
    proposal = Proposal(
        {name: value for name, value in settings.items() if name not in data and value != "auto"}
    )
    source = _choose_bundle(bundle, data, proposal)
    propose = _plan_segmenter if segments(read_json(source.config("train"))) else _plan_predictor
    overlay, recipe, scan, measured = propose(source, data, proposal, asked)
    cohort = recipe.build("cohort")
    seconds = _estimate(recipe, cohort, measured)
    write_json(output, overlay)
    options = [word for name, path in data.items() for word in (f"--{name}", str(path))]
    command = bundle_command(
        "training", [source.config("train"), output], "--output_dir", f"runs/{output.stem}", *options
    )
    return "\n".join(
        [
            f"{cohort.name}: a {cohort.task.kind} task, with the outputs {', '.join(cohort.task.outputs)}.",
            f"{len(measured.size)} training cases of {measured.channels} channel(s). Median (10% to 90%):",
            measured.describe(scan),
            "",
            *proposal.reasons,
            "",
            f"Wrote {output}. Training should take about {_duration(seconds)} here. To start it:",
            f"  {command}",
        ]
    )


def _plan_predictor(
    source: Bundle, data: Mapping[str, Path], proposal: Proposal, asked: Mapping[str, Any]
) -> Draft:
    if "backbone" in read_json(source.config("train")):  # whose network was built for one backbone
        source = shipped_bundles().get(source.name, source)
    scan = scan_type(read_json(source.config("train"))["cohort"]["kind"])
    if scan not in BUNDLE_FOR:
        raise InputError(f"{source.name} reads points in mm, and has no patch size to plan.")

    # A trained bundle may have any encoding, but the plan starts from the shipped AFPE.
    shipped = read_json(shipped_bundles().get(source.name, source).config("train"))
    start = {name: shipped[name] for name in (*ALWAYS_PROPOSED, "learn_scales")}
    if "scaling" in shipped:  # decided below, so that the manifest is not read again for it
        start["scaling"] = "@intensity"

    def recipe(*overlays: Mapping[str, Any]) -> Resolved:
        return resolve(source, [start, *overlays], {**proposal.stated, **data})

    warn_of_idle(recipe().idle)
    cohort = recipe(proposal.settings).build("cohort")
    cases = cohort.splits["train"]
    if "intensity" in shipped:
        stated = proposal.stated.get("intensity")
        proposal.choose("intensity", *((stated, "") if stated else decide_intensity(cases)))
    reading = recipe(proposal.settings).build("reading")
    measured = measure(cases, Compose(reading[: [type(step) for step in reading].index(FitSized)]), scan)

    network = _choose_network(source, len(cases), asked, proposal)
    pretrained = "backbone" in network
    propose_geometry(proposal, measured, scan, pretrained)
    if scan.has_time:
        add_time(proposal, *_time_axis(recipe(network if pretrained else {})))
    if not pretrained:
        propose_schedule(proposal, len(cases))

    stated = _as_resolved(proposal.stated, recipe())
    overlay = as_json({"encoding": "afpe", **network, **stated, **proposal.settings})
    channels = 3 if overlay.get("colour") else measured.channels
    return Draft(overlay, recipe(overlay, {"num_channels": channels}), scan, measured)


def _plan_segmenter(
    source: Bundle, data: Mapping[str, Path], proposal: Proposal, asked: Mapping[str, Any]
) -> Draft:
    if asked:
        raise InputError(f"{source.name} has no pretrained backbone. Leave out {', '.join(asked)}.")
    given = resolve(source, overrides={**proposal.stated, **data})
    warn_of_idle(given.idle)
    cohort, scan = given.build("cohort"), scan_type(given.build("scan_kind"))
    cases = cohort.splits["train"]
    measured = measure(cases, Compose(given.build("reading#0")), scan)
    if scan.has_slices:
        stated = proposal.stated.get("intensity")
        proposal.choose("intensity", *((stated, "") if stated else decide_intensity(cases)))
        propose_crops(proposal, measure_stacks(cases, given.config["spacing"]))
    else:
        propose_pictures(proposal, measured.size)
    propose_length(proposal, len(cases), given.build("batch_size"))
    overlay = as_json({**_as_resolved(proposal.stated, given), **proposal.settings})
    sizes = {
        "num_channels": measured.channels,
        "num_outputs": len(cohort.task.channels),
        "spatial_dims": len(scan.axes),
    }
    return Draft(overlay, resolve(source, [overlay, sizes], data), scan, measured)


def _as_resolved(stated: Mapping[str, Any], recipe: Resolved) -> dict[str, Any]:
    """Names of columns as a config must spell them."""
    return {name: recipe.config[name] if name in COLUMNS else value for name, value in stated.items()}


def _check_request(output: Path, settings: Mapping[str, Any]) -> dict[str, Path]:
    """The settings that name the data."""
    for name in settings:
        if name in ALWAYS_PROPOSED:
            raise InputError(f"plan chooses {name} itself. Leave it out.")
        if name == "finetune_from":
            raise InputError("Trained weights fix all that plan would choose. Fine-tune without a plan.")
    if not (
        data := {name: Path(settings[name]).expanduser() for name in DATA_SETTINGS if settings.get(name)}
    ):
        raise InputError("Name the data to measure: give --dataset_dir or --manifest.")
    if output.exists():
        raise InputError(f"{output} already exists. Choose another --output.")
    return data


def _choose_bundle(named: str | None, data: Mapping[str, Path], proposal: Proposal) -> Bundle:
    """The bundle for this type of scan. A manifest's columns of scans become the channels."""
    if named:
        resolve(Bundle.find(named), overrides=proposal.stated)  # a mistyped setting comes before any reading
    channels, manifest = proposal.stated.get("channels"), data.get("manifest")
    if manifest and not manifest.exists():
        manifest = data.get("dataset_dir", Path()) / manifest
    if (
        manifest
        and not channels
        and (columns := find_image_columns(manifest))
        and [c.lower() for c in columns] != ["image"]
    ):
        channels = proposal.choose("channels", list(map(as_plain_text, columns)), "these columns name scans")
    if named:
        return Bundle.find(named)
    if _has_label_maps(manifest, data.get("dataset_dir")):
        proposal.reasons.append(f"bundle {SEGMENTER}: the data has label maps to learn.")
        return Bundle.find(SEGMENTER)
    if manifest:
        scan = _scan_type_in(manifest, channels)
    elif present := sources_in(data["dataset_dir"]):
        scan = present[0].scan
    else:
        raise InputError(
            f"{data['dataset_dir']} holds no published data set. List your scans in a --manifest."
        )
    proposal.reasons.append(f"bundle {BUNDLE_FOR[scan]}: it reads {scan.name}s.")
    return Bundle.find(BUNDLE_FOR[scan])


def _has_label_maps(manifest: Path | None, folder: Path | None) -> bool:
    lists = [manifest] if manifest else [folder / name for name in LISTS] if folder else []
    return any(path.is_file() and names_label_maps(path) for path in lists)


def _choose_network(
    source: Bundle, cases: int, asked: Mapping[str, Any], proposal: Proposal
) -> dict[str, Any]:
    """The overlay to start from. `asked` holds the settings of a backbone that the user gave."""
    is_small, is_refused = cases < SMALL_DATA_SET, str(asked.get("backbone", "")) == "None"
    if is_refused and len(asked) > 1:
        raise InputError(f"Without a backbone, leave out {', '.join(asked.keys() - {'backbone'})}.")
    from_scratch = any(name == "patch_size" or name.startswith("network_def") for name in proposal.stated)
    if not is_refused and (asked or (is_small and not from_scratch and "pretrained" in source.overlays())):
        network = read_json(file := find_overlay(source, "pretrained")) | dict(asked)
        resolve(source, [file], asked)
        try:
            describe_backbone(network["backbone"])
        except InputError as error:
            if asked:
                raise
            proposal.reasons.append(f"backbone: none, though one suits so few cases. {error}")
        else:
            why = "as you asked" if asked else f"{cases:,} cases are few to learn from nothing"
            proposal.reasons.append(
                f"network: that of pretrained.json on {network['backbone']}, with its schedule: {why}. "
                "To go without, give --backbone None."
            )
            return network
    if is_small and source.config("small").is_file():
        proposal.reasons.append("network: that of small.json, since the paper's needs thousands of cases.")
        return read_json(source.config("small"))
    return {}


def _scan_type_in(manifest: Path, channels: Any) -> ScanType:
    cases = read_cases(manifest, VOLUME.name, channels)[:TRIED_CASES]
    for case in cases:
        for scan in BUNDLE_FOR:
            with suppress(InputError):
                scan.read(Path(str(case.scan)))
                return scan
    raise InputError(
        f"The first files of {manifest} are not readable as volumes, videos or radiographs. To see why, name "
        f"a bundle: {', '.join(BUNDLE_FOR.values())}."
    )


def _time_axis(recipe: Resolved) -> tuple[float, float]:
    """The bundle's scale in time, and the seconds from a clip's first patch to its last."""
    network, frames, stride, rate = map(recipe.build, ("network_def", "frames", "stride", "frame_rate"))
    patch = getattr(network, "patch_size", [1])[0]
    return network.positions.encoding.scales[0].item(), (frames - patch) * stride / (rate or 50)


def _estimate(recipe: Resolved, cohort: Cohort, measured: Measurements) -> float:
    """The seconds of preparing each case once, and of all epochs. Scoring a sample costs half a step."""
    train, val = cohort.splits["train"], cohort.splits["val"]
    scored = len(val) * recipe.config.get("clips", 1) / recipe.config["val_interval"]
    is_frozen = recipe.config.get("train_blocks") == 0
    features, step = time_frozen(recipe, train) if is_frozen else (0, time_step(recipe, train))
    once = (measured.reading_seconds + features) * sum(map(len, cohort.splits.values()))
    return once + step * (len(train) + scored / 2) * recipe.config["epochs"]


def _duration(seconds: float) -> str:
    minutes = max(round(seconds / 60), 1)
    return f"{minutes} minute{'s' * (minutes > 1)}" if minutes < 120 else f"{seconds / 3600:.0f} hours"
