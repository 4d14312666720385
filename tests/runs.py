"""Running the real bundles, shrunk until a training takes about a second."""

import subprocess
import sys

import torch
from monai.bundle import run

from afpe_monai.files import read_json
from afpe_monai.workflow import Bundle

SMALL_VIT = {
    "network_def#hidden_size": 24,
    "network_def#mlp_dim": 24,
    "network_def#num_layers": 2,
    "network_def#num_heads": 2,
    "network_def#dim_head": 8,
}
TINY = {
    "organ3d_afpe": {**SMALL_VIT, "phantoms": 88, "image_size": 8, "train_tokens": 16},
    "feret_mlp": {"network_def#hidden_size": 16, "phantoms": 20},
    "chestx_afpe": {**SMALL_VIT, "phantoms": 60, "image_size": 28, "patch_size": 7, "samples_at_once": 8},
    "echonet_afpe": {**SMALL_VIT, "phantoms": 20, "image_size": 16, "frames": 4, "clips": 2},
}
BUNDLES = tuple(TINY)  # Those with one prediction for each case.
TINY["segment_afpe"] = {
    "features": [6, 8, 8],
    "phantoms": 10,
    "image_size": 32,
    "slices": 3,
    "batch_size": 2,
}


def configs(bundle, *names):
    return [str(Bundle.find(bundle).config(name)) if isinstance(name, str) else str(name) for name in names]


def tiny(name, stock=False, **settings):
    """With `stock`, for a network that is not ours."""
    ours = ("network_def", "train_tokens", "patch_size", "features") if stock else ()
    unused = (*ours, "phantoms") if settings.get("manifest") or settings.get("dataset_dir") else ours
    sizes = TINY["segment_afpe" if name.startswith("heart") else name]
    own = {key: value for key, value in sizes.items() if not key.startswith(unused)}
    return {"batch_size": 16, **own, "epochs": 2, "val_interval": 1, "device": "cpu", **settings}


def train(name, output, *overlays, **settings):
    files = configs(name, "train", *overlays)
    run("training", config_file=files, output_dir=str(output), **tiny(name, **settings))
    return Bundle(output)


def evaluate(bundle, output, **settings):
    settings = {"resamples": 20, "report": False, "device": "cpu", **settings}
    files = configs(bundle.root, "train", "evaluate")
    run("evaluation", config_file=files, output_dir=str(output), **settings)
    return read_json(output / "metrics.json")


def infer(bundle, files, output, **settings):
    (config,) = configs(bundle.root, "inference")
    run("inference", config_file=config, dataset_dir=str(files), output_dir=str(output), **settings)
    return output / "predictions.csv"


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def bundle_command(*arguments, **options):
    command = [sys.executable, "-W", "ignore", "-m", "monai.bundle", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=300, **options)


def assert_same_weights(first, second):
    torch.testing.assert_close(torch.load(first.weights), torch.load(second.weights), rtol=0, atol=0)
