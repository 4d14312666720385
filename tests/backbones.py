"""Tiny pretrained models, saved as the hub holds them."""

import pytest
import torch

from afpe_monai.files import write_json

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]


def save_backbone(folder, model_type="dinov2", seed=0, **options):
    """Return the model, in which no weight is left at a value that would hide a mistake."""
    transformers = pytest.importorskip("transformers", reason="needs the extra `pretrained`")
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 4}
    mlp = {"intermediate_size": 24} if model_type == "vit" else {"mlp_ratio": 2}
    config = transformers.AutoConfig.for_model(model_type, image_size=32, **sizes | mlp | options)
    torch.manual_seed(seed)
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    write_json(folder / "preprocessor_config.json", {"image_mean": MEAN, "image_std": STD})
    return model
