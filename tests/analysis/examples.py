"""Seeded predictions of each kind."""

import numpy as np
from scipy.special import expit, softmax

from afpe_monai.analysis.predictions import Predictions
from afpe_monai.tasks import build_task

KINDS = ("multiclass", "multilabel", "regression")


def example(kind, cases=120, outputs=("a", "b", "c"), *, noise=1.0, seed=0, **fields):
    """The truth is the same for every seed. Class scores are rounded, so that many are tied."""
    shape = (cases, len(outputs))
    truth = np.random.default_rng(1234)
    error = noise * np.random.default_rng(seed).normal(size=shape)
    if kind == "multiclass":
        true = np.eye(len(outputs))[truth.integers(len(outputs), size=cases)]
        predicted = softmax(np.round(1.5 * true + error), axis=1)
    elif kind == "multilabel":
        true = (truth.random(shape) < 0.3).astype(float)
        predicted = expit(np.round(1.5 * true + error - 1, 1))
    else:
        true = truth.normal(50, 2, shape)
        predicted = true + error
    return Predictions(
        build_task(kind, tuple(outputs)), [f"{i:04}" for i in range(cases)], predicted, true, **fields
    )


def study_record():
    """A made-up study.json with three seeds, one seed, an undefined score and an unfinished run."""
    scores = {
        ("afpe", 1): [(0.6, 0.01), (0.7, 0.02), (0.8, 0.03)],
        ("spe", 1): [(0.4, 0.01), (None, None)],
        ("afpe", 4): [(0.5, 0.04)],
    }
    runs = {"spe_a4_seed0": {"variant": "spe", "dataset": None, "anisotropy": 4, "seed": 0}}
    for (variant, anisotropy), seeds in scores.items():
        for seed, (value, std) in enumerate(seeds):
            runs[f"{variant}_a{anisotropy}_seed{seed}"] = {
                "variant": variant,
                "dataset": None,
                "anisotropy": anisotropy,
                "seed": seed,
                "data": "made up",
                "best_epoch": 1,
                "seconds": 60,
                "cpu_seconds": 60,
                "validation": {},
                "metrics": {"r2": {"value": value, "std": std, "ci95": [None, None]}},
            }
    variants = {"afpe": {}, "spe": {}}
    return {"format_version": 1, "metric": "r2", "synthetic": False, "variants": variants, "runs": runs}
