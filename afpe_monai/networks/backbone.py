"""A pretrained 2D backbone: the network, and fetching its weights."""

import hashlib
import importlib.util
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from afpe_monai.errors import InputError, missing_extra
from afpe_monai.files import file_sha256, read_json
from afpe_monai.networks.blocks import TransformerBlock
from afpe_monai.networks.positions import patch_grid

# A GPU would take more, but on a CPU larger passes leave its caches and are slower.
PATCHES_AT_ONCE = {"cpu": 1024, "other": 32768}
FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
MODEL_TYPES = ("dinov2", "dinov2_with_registers", "vit")
TOLERANCE = 1e-3
# What a name without `@revision` stands for, so that a new commit on the hub changes no default.
PINNED = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}


class Backbone(nn.Module):
    """The blocks of a ViT for 2D images of one size. `load_backbone` gives it its weights.

    Args:
        config: What `describe_backbone` returns.
        size: Rows and columns that images are resized to, rounded up to whole patches.
        cells: The most cells on each side of the grid. A cell is the mean of two patches or more on a side.
        depths: Where features are read, as shares of the blocks. Later blocks are left out.
        train_blocks: How many of the last blocks learn.
    """

    mean: Tensor
    std: Tensor
    pooling: Tensor

    def __init__(
        self,
        config: Mapping[str, Any],
        size: Sequence[int],
        cells: int,
        depths: Sequence[float],
        train_blocks: int,
    ) -> None:
        super().__init__()
        self.config = dict(config)
        width, heads, patch = config["width"], config["heads"], config["patch"]
        patches = patch_grid(list(size), [patch, patch])
        self.size = [count * patch for count in patches]
        self.grid = [max(min(cells, count // 2), 1) for count in patches]
        if not depths or not all(0 < depth <= 1 for depth in depths):
            raise InputError(f"depths must be shares of the backbone, above 0 and up to 1; got {depths}.")
        self.read_blocks = sorted({math.ceil(depth * config["blocks"]) - 1 for depth in depths})
        self.out_channels = width * len(self.read_blocks)
        if train_blocks > (count := self.read_blocks[-1] + 1):
            raise InputError(f"train_blocks is {train_blocks}, but the backbone has {count}. Lower it.")

        self.projection = nn.Conv2d(len(config["mean"]), width, patch, patch, bias=False)
        self.offsets = nn.Parameter(torch.zeros(*patches, width))
        self.special_tokens = nn.Parameter(torch.zeros(1 + config["registers"], width))
        self.blocks = nn.ModuleList(
            TransformerBlock(width, config["mlp_dim"], heads, width // heads, 0.0, True, False)
            for _ in range(count)
        )
        for part in self.modules():
            if isinstance(part, nn.LayerNorm):
                part.eps = config["norm_eps"]
        self.requires_grad_(False)
        self.blocks[count - train_blocks :].requires_grad_(True)
        self.frozen = train_blocks == 0
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(-1, 1, 1), persistent=False)
        self.register_buffer("pooling", torch.kron(*map(_area_means, patches, self.grid)), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """`(images, out_channels, *grid)` for grey or RGB `images` of any size, with values of 0 to 1."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
            if not torch.compiler.is_compiling():
                patches = PATCHES_AT_ONCE["cpu" if images.is_cpu else "other"]
                parts = images.split(max(patches // self.pooling.shape[1], 1))
                return torch.cat([self._features(part) for part in parts])
        return self._features(images)

    def hidden_states(self, pixels: Tensor) -> list[Tensor]:
        """After each block that is read, the class token, the register tokens and then the patches."""
        patches = self.projection(pixels).flatten(2).transpose(1, 2) + self.offsets.flatten(0, 1)
        tokens = torch.cat([self.special_tokens.expand(patches.shape[0], -1, -1), patches], dim=1)
        states: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if index in self.read_blocks:
                states.append(tokens)
        return states

    @torch.jit.unused
    def digest(self) -> str:
        """Sums up all that decides the features, but for the weights that learn."""
        digest = hashlib.sha256(
            repr((self.config["heads"], self.config["norm_eps"], self.read_blocks)).encode()
        )
        for tensor in (*self.parameters(), *self.buffers()):
            if not tensor.requires_grad:
                digest.update(repr(tensor.shape).encode())
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:32]

    def _features(self, images: Tensor) -> Tensor:
        pixels = functional.interpolate(images, self.size, mode="bilinear")
        cells: list[Tensor] = []
        for tokens in self.hidden_states((pixels - self.mean) / self.std):
            patches = tokens[:, self.special_tokens.shape[0] :]
            cells.append(self.pooling @ functional.layer_norm(patches, [self.offsets.shape[2]]))
        return torch.cat(cells, dim=2).transpose(1, 2).unflatten(2, self.grid)


def find_backbone(network: nn.Module) -> Backbone | None:
    return next((part for part in network.modules() if isinstance(part, Backbone)), None)


def _area_means(patches: int, cells: int) -> Tensor:
    """`(cells, patches)`: how much of each of some equal cells along an axis each patch covers."""
    return torch.eye(patches).repeat_interleave(cells, dim=0).view(cells, patches, patches).mean(dim=1)


def can_load_backbones() -> bool:
    return importlib.util.find_spec("transformers") is not None


def describe_backbone(backbone: str | Path | None) -> dict[str, Any]:
    """All that builds a pretrained model, but for its weights.

    Args:
        backbone: A folder, or a name on the Hugging Face hub. `name@revision` picks a commit, tag or branch.

    Returns:
        Its name, commit and SHA-256, its sizes and its normalisation. It holds no path.
    """
    folder, revision = _fetch(backbone)
    stated, preprocessing = (read_json(folder / name) for name in FILES[:2])
    if stated.get("model_type") not in MODEL_TYPES or stated.get("use_swiglu_ffn"):
        kind = f"{stated.get('model_type')}{' with SwiGLU' * bool(stated.get('use_swiglu_ffn'))}"
        raise InputError(f"{backbone} is of the type {kind}. Choose a backbone of: {', '.join(MODEL_TYPES)}.")
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return {
        "name": str(backbone).partition("@")[0]
        if revision
        else re.sub(r"[^\w.-]", "_", folder.resolve().name),
        "revision": revision,
        "sha256": file_sha256(folder / FILES[2]),
        "width": config.hidden_size,
        "mlp_dim": config.intermediate_size
        if config.model_type == "vit"
        else int(config.hidden_size * config.mlp_ratio),
        "blocks": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "patch": config.patch_size,
        "registers": getattr(config, "num_register_tokens", 0),
        "norm_eps": config.layer_norm_eps,
        **_normalization(preprocessing, config.num_channels, backbone),
    }


def same_backbone(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    """Whether two results of `describe_backbone` are one model, under whatever name and revision."""
    anonymous = {"name": None, "revision": None}
    return {**(first or {}), **anonymous} == {**(second or {}), **anonymous}


@torch.no_grad()
def load_backbone(target: Backbone, backbone: str | Path | None) -> None:
    """Give `target` the weights that its config describes, and check that it then computes the same."""
    name, revision = target.config["name"], target.config["revision"]
    is_recorded = revision and backbone in (None, name)
    folder, _ = _fetch(name, revision) if is_recorded else _fetch(backbone)
    if file_sha256(folder / FILES[2]) != target.config["sha256"]:
        raise InputError(
            f"This config was saved for the backbone {name}, and {backbone} has other weights. "
            "To change the backbone, start from a shipped bundle with pretrained.json."
        )
    model = _read_model(folder, backbone or name)
    pixels = torch.randn(1, len(target.config["mean"]), *target.size, generator=torch.Generator())
    any_size = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    # What a blank image embeds to: the class and register tokens, and each patch's position and bias.
    blank = model.embeddings(torch.zeros_like(pixels), **any_size)[0]
    target.special_tokens.copy_(blank[: len(target.special_tokens)])
    target.offsets.copy_(blank[len(target.special_tokens) :].view_as(target.offsets))
    target.projection.weight.copy_(model.embeddings.patch_embeddings.projection.weight)
    blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    for own, block in zip(target.blocks, blocks, strict=False):
        own.load_state_dict(_block_weights(block))

    expected = model(pixels, output_hidden_states=True, **any_size).hidden_states[len(target.blocks)]
    if not (target.hidden_states(pixels)[-1] - expected).norm() <= TOLERANCE * expected.norm():
        raise InputError(f"{backbone or name} differs from a standard ViT in its blocks. Choose another.")


def _fetch(backbone: str | Path | None, revision: str | None = None) -> tuple[Path, str | None]:
    """The folder with the model's files, and their revision if they come from the hub."""
    if not can_load_backbones():
        raise missing_extra("transformers", "pretrained")
    if not backbone:
        raise InputError("Name the pretrained model: give --backbone a hub name or a folder.")
    hint = f"Put its {', '.join(FILES[:2])} and {FILES[2]} into a folder, and give --backbone FOLDER."
    if (folder := Path(str(backbone).replace("::", "#")).expanduser()).is_dir():
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise InputError(f"The backbone {folder} has no {missing[0]}. Pickles are not read. {hint}")
        return folder, None
    repository, _, stated = str(backbone).partition("@")
    if folder.is_absolute() or repository.startswith(".") or len(Path(repository).parts) > 2:
        raise InputError(f"The backbone {backbone} is no folder. {hint}")
    from huggingface_hub import hf_hub_download

    revision = revision or stated or PINNED.get(repository)
    try:
        for name in FILES:
            folder = Path(hf_hub_download(repository, name, revision=revision)).parent
            revision = folder.name
    except Exception as error:  # the client and its transport raise many kinds
        raise InputError(
            f"Cannot fetch {name} of the backbone {backbone} ({type(error).__name__}). {hint}"
        ) from error
    return folder, revision


def _normalization(stated: Mapping[str, Any], channels: int, backbone: object) -> dict[str, list[float]]:
    """The mean and deviation of each channel, for pixels from 0 to 1."""
    unit = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255
    mean, std = (
        (stated.get("image_mean"), stated.get("image_std")) if stated.get("do_normalize", True) else (0, 1)
    )
    if mean is None or std is None:
        raise InputError(f"{FILES[1]} of {backbone} lacks image_mean or image_std. Add them.")
    return {
        name: [
            round(value / unit, 9) for value in (values if isinstance(values, list) else [values] * channels)
        ]
        for name, values in (("mean", mean), ("std", std))
    }


def _read_model(folder: Path, name: object) -> Any:
    from transformers import AutoModel
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # It lists a classifier's unused head. What is missing is refused below.
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            model, report = AutoModel.from_pretrained(
                folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # many kinds, for a damaged file or one that does not fit its config
        raise InputError(f"Cannot read the backbone {name}: {str(error).splitlines()[0]}") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    if missing := sorted(key for key in report["missing_keys"] if not re.search("pooler|mask_token", key)):
        raise InputError(f"The backbone {name} lacks the weight {missing[0]}. Save the whole model.")
    return model.float().eval()


def _block_weights(block: nn.Module) -> dict[str, Tensor]:
    """A block's weights as `TransformerBlock` holds them. Layer scales fold into the layers before them."""
    *qkv, out, first, second = (part for part in block.modules() if isinstance(part, nn.Linear))
    norm1, norm2 = (part for part in block.modules() if isinstance(part, nn.LayerNorm))
    scales = [value for name, value in block.named_parameters() if name.endswith("lambda1")]
    layers = {"norm1": norm1, "norm2": norm2, "attn.out_proj": out, "linear1": first, "linear2": second}
    weights = {
        f"{name}.{key}": value for name, part in layers.items() for key, value in part.state_dict().items()
    }
    for name, scale in zip(("attn.out_proj", "linear2"), scales, strict=False):
        weights[f"{name}.weight"] = weights[f"{name}.weight"] * scale[:, None]
        weights[f"{name}.bias"] = weights[f"{name}.bias"] * scale
    biases: list[Tensor] = [
        torch.zeros(part.out_features) if part.bias is None else part.bias for part in qkv
    ]
    return weights | {
        "attn.qkv.weight": torch.cat([part.weight for part in qkv]),
        "attn.qkv.bias": torch.cat(biases),
    }
