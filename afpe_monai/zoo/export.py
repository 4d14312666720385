"""`afpe-monai export`: a bundle's network as TorchScript or ONNX, checked against the network itself."""

import importlib.util
import logging
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ckpt_export, onnx_export
from torch import Tensor

from afpe_monai.analysis.cautions import SYNTHETIC_WARNING
from afpe_monai.bundle.folder import METADATA_KEY, Bundle
from afpe_monai.data.batches import geometry_of
from afpe_monai.errors import InputError, missing_extra
from afpe_monai.files import atomic_path, read_json, write_json
from afpe_monai.networks.base import PlainNetwork
from afpe_monai.networks.ensemble import Ensemble, PlainEnsemble
from afpe_monai.networks.vit import Encoder
from afpe_monai.tensor_files import save_tensors
from afpe_monai.workflow.predictor import Predictor

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4
RELATIVE_TOLERANCE = 1e-5  # For regressions in large units, which float32 cannot hold as closely.
Inputs = dict[str, Tensor]


def export(bundle: str, output: Path, overwrite: bool = False) -> None:
    """Write the format that the suffix of `output` names, unless its outputs differ from the network's."""
    if output.suffix not in (".ts", ".onnx"):
        raise InputError(f"--output must end in .ts for TorchScript or in .onnx for ONNX; got {output}.")
    if output.exists() and not overwrite:
        raise InputError(f"{output} exists. Choose another --output, or add --overwrite.")
    predictor = Predictor(bundle, device="cpu")
    predictor.require_one_scan("An export")
    trial, synthetic = _example_inputs(predictor, variant=1), predictor.bundle.synthetic
    with tempfile.TemporaryDirectory() as folder, _quiet():
        # TorchScript stores its own file name, and MONAI Deploy finds the configs only under that name.
        file = Path(folder, output.name)
        with torch.no_grad():
            expected = predictor.network(**trial) / (
                temperature := predictor.decisions.calibration_temperature
            )
        if temperature != 1:
            _build_in_temperature(predictor, Bundle(Path(folder, "bundle")))
        try:
            exported = (_to_torchscript if output.suffix == ".ts" else _to_onnx)(predictor, file, trial)
        except Exception as error:
            if isinstance(error, InputError) or not isinstance(
                predictor.network, PlainNetwork | PlainEnsemble
            ):
                raise
            name, cause = (
                type(getattr(predictor.network, "module", predictor.network)).__name__,
                str(error).strip().partition("\n")[0],
            )
            raise InputError(f"PyTorch cannot export {name} as {output.suffix}: {cause}") from error
        difference = float((exported - expected).abs().max())
        if not difference <= max(TOLERANCE, RELATIVE_TOLERANCE * float(expected.abs().max())):
            raise InputError(
                f"The export differs from the network by {difference:.1g}, so it was not written."
            )
        with atomic_path(output) as scratch:
            shutil.copyfile(file, scratch)
    logger.info("Wrote %s. It takes %s, and matches within %.1g.", output, ", ".join(trial), difference)
    if synthetic:
        logger.warning(SYNTHETIC_WARNING)


def _build_in_temperature(predictor: Predictor, copy: Bundle) -> None:
    """Turn to a `copy` whose last layer divides the logits. Its config, which exports embed, does not."""
    network, temperature = predictor.network, predictor.decisions.calibration_temperature
    if isinstance(network, Ensemble):
        network.temperatures *= temperature
    elif (head := network.get_classifier()) is not None:
        for parameter in head.parameters():
            parameter.data /= temperature
    else:
        raise InputError(
            "Without a last linear layer, no export can hold the calibration_temperature. Set it to 1."
        )
    save_tensors(network.state_dict(), copy.weights)
    metadata = predictor.bundle.metadata
    metadata[METADATA_KEY].get("chosen", {})["calibration_temperature"] = 1
    write_json(copy.config("metadata"), metadata)
    write_json(
        copy.config("inference"),
        read_json(predictor.bundle.config("inference")) | {"calibration_temperature": 1},
    )
    predictor.bundle = copy


def _to_torchscript(predictor: Predictor, file: Path, trial: Inputs) -> Tensor:
    """Write `file`, and return its outputs for `trial`."""
    try:
        ckpt_export(**_arguments(predictor.bundle, file))
    except Exception:  # TorchScript raises many kinds for Python that it cannot compile
        if not isinstance(predictor.network, PlainNetwork | PlainEnsemble):
            raise
        shape = list(_example_inputs(predictor, variant=0)["image"].shape)
        ckpt_export(**_arguments(predictor.bundle, file), use_trace=True, input_shape=shape)
    image, geometry = trial["image"], geometry_of(trial)
    output = torch.jit.load(file)(image, **geometry)
    return (output[0] if isinstance(output, tuple | list) else output).detach()


def _to_onnx(predictor: Predictor, file: Path, trial: Inputs) -> Tensor:
    """Write `file`, and return its outputs for `trial`."""
    for package in ("onnx", "onnxruntime", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise missing_extra(package, "onnx")
    import onnxruntime

    example = _example_inputs(predictor, variant=0)
    image = example.pop("image")
    sizes = [axis for axis in range(2, image.dim()) if image.shape[axis] != trial["image"].shape[axis]]
    free = ({0: "batch"} | {axis: f"size_{axis - 2}" for axis in sizes}, *({0: "batch"} for _ in example))
    onnx_export(
        **_arguments(predictor.bundle, file),
        input_shape=list(image.shape),
        use_trace=True,  # Without it, MONAI drops the options below.
        converter_kwargs={
            "input_names": list(trial),
            "output_names": ["pred"],
            "kwargs": example,
            "dynamic_shapes": free,
            "dynamo": True,
            "external_data": False,
            "verbose": False,
        },
    )
    _describe_onnx(file, predictor.bundle)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {name: value.numpy() for name, value in trial.items()})[0])


def _arguments(bundle: Bundle, file: Path) -> dict[str, Any]:
    """What both of MONAI's exporters take."""
    return {
        "net_id": "network_def",
        "filepath": str(file),
        "ckpt_file": str(bundle.weights),
        "meta_file": str(bundle.config("metadata")),
        "config_file": str(bundle.config("inference")),
    }


def _describe_onnx(file: Path, bundle: Bundle) -> None:
    """Embed the configs, as in TorchScript, and drop the stack traces with their local paths."""
    from onnxscript import ir

    model = ir.load(file)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        node.metadata_props.clear()
    for config in (bundle.config("metadata"), bundle.config("inference")):
        model.metadata_props[config.name] = config.read_text("utf-8")
    ir.save(model, file)


def _example_inputs(predictor: Predictor, variant: int) -> Inputs:
    sample = predictor.bundle.metadata["network_data_format"]["inputs"]["image"]
    inputs = predictor.network.example_inputs([sample["num_channels"], *sample["spatial_shape"]], variant)
    # Other images are centred on zero, which is the network's default. Dropping slices shifts them.
    if (
        "spacing" in inputs
        and any(isinstance(part, Encoder) for part in predictor.network.modules())
        and (predictor.config.settings.anisotropy or 1) > 1
    ):
        inputs["origin"] = -8 * inputs["spacing"].flip(0)
    return inputs


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporters' pages of progress and notices. Comparing the outputs says more."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
