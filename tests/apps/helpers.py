import csv
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from afpe_monai.cli import main
from afpe_monai.files import read_json, write_json

COMMAND = Path(sys.executable).with_name("afpe-monai")
REASON = "the model takes CT in Hounsfield units"


def predicted(bundle, *arguments):
    """The named scores in each row that `afpe-monai predict` writes."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "predictions.csv")
        main(["predict", *map(str, [bundle, *arguments, "--output", output])])
        rows = list(csv.DictReader(output.read_text(encoding="utf-8").splitlines()))
    return [
        {name.removeprefix("pred_"): float(text) for name, text in row.items() if name.startswith("pred_")}
        for row in rows
    ]


def hounsfield(seed, shape=(20, 18, 10)):
    return np.random.default_rng(seed).integers(-300, 400, shape).astype(np.int16)


def edit_metadata(bundle, synthetic=False, first_output=None):
    path = bundle / "configs" / "metadata.json"
    metadata = read_json(path)
    metadata["afpe_monai"]["synthetic"] = synthetic
    if first_output:
        metadata["network_data_format"]["outputs"]["pred"]["channel_def"]["0"] = first_output
    write_json(path, metadata)
    return bundle


def drop_a_weight(bundle):
    path = bundle / "models" / "model.pt"
    weights = torch.load(path)
    del weights["head.weight"]
    torch.save(weights, path)
    return bundle
