"""Reading the paper's authors' Lightning checkpoints, without running any code that they may hold."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from afpe_monai.errors import InputError, missing_extra, unknown_name
from afpe_monai.tensor_files import load_tensors

REPOSITORY = "afpe/afpe"
ENUMS = ("PosEncType", "ModelType", "OptimizerType", "SchedulerType", "PatchEmbeddingType")
# What the authors call each encoding, and what the paper does.
ENCODING_NAMES = {"isofpe": "afpe", "fourier": "ifpe", "sincos": "spe"}


def read_checkpoint(file: Path) -> tuple[dict[str, Tensor], str]:
    """The network's weights, and the name of the encoding that it was trained with."""
    if not file.is_file():
        raise InputError(f"{file} is not a file. To fetch one from the authors' repository, give --name.")
    checkpoint = _load(file)
    try:
        weights = {
            key.removeprefix("model."): tensor.float()
            for key, tensor in checkpoint.get("state_dict").items()
            if key.startswith("model.")
        }
        encoding = str(checkpoint["hyper_parameters"]["posenc"])
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is not one of the authors' checkpoints, which have a state_dict and a posenc setting."
        ) from error
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise InputError(f"{file} holds weights that are NaN or infinite. Use another checkpoint.")
    return weights, ENCODING_NAMES.get(encoding, encoding)


def download_checkpoint(name: str) -> Path:
    """The file `name`, with or without its suffix, from the authors' repository on Hugging Face."""
    try:
        from huggingface_hub import HfApi
    except ImportError as error:
        raise missing_extra("huggingface_hub", "hub") from error
    hub = HfApi()
    try:
        files = hub.list_repo_files(REPOSITORY)
        matches = [name] if name in files else [file for file in files if file.rpartition(".")[0] == name]
        if len(matches) == 1:
            return Path(hub.hf_hub_download(REPOSITORY, matches[0]))
    except Exception as error:  # which kinds depends on the HTTP client that the hub's version uses
        raise InputError(
            f"Cannot fetch {name} from {hub.endpoint}/{REPOSITORY} ({type(error).__name__}). "
            "Try again, or download the file and give its path."
        ) from error
    raise unknown_name("checkpoint", name, matches or files)


def _load(file: Path) -> Any:
    # An enum's member is pickled as `Enum(value)`, or by some Pythons as `getattr(Enum, name)`. These
    # stand-ins turn both into text.
    stand_ins: list[Any] = [(lambda value: value, f"posenc.enums.{name}") for name in ENUMS]
    stand_ins.append((lambda _, name: name.lower(), "builtins.getattr"))
    with torch.serialization.safe_globals(stand_ins):
        try:
            return load_tensors(file)
        except InputError as error:
            code = []
            with suppress(Exception):  # torch raises many kinds for a damaged file
                code = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
            if code:
                raise InputError(
                    f"{file} is refused: loading it would run {code}. Nothing was run."
                ) from error
            raise InputError(f"{file} is damaged, or is not a checkpoint. Download it again.") from error
