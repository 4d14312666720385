"""Writing small manifests, and looking into their cohorts."""

import math
from collections import Counter

from afpe_monai.data import load_cohort


def manifest(columns, rows):
    return f"image,{columns}\n" + "".join(f"{index}.png,{row}\n" for index, row in enumerate(rows))


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def cases(cohort):
    return sorted((case for found in cohort.splits.values() for case in found), key=lambda case: case.id)


def ids(cohort):
    return {split: [case.id for case in found] for split, found in cohort.splits.items()}


def parts_of(splits, owner):
    """For each patient, as `owner` tells them from a case's id, the number of parts that they lie in."""
    return Counter(each for found in splits.values() for each in {owner(case.id) for case in found})


def marks(cohort):
    """The targets as text, with a word for each case and ? for unknown: "10 0?"."""
    return " ".join(
        "".join("?" if math.isnan(v) else f"{v:g}" for v in case.target) for case in cases(cohort)
    )


def load_label_maps(dataset_dir=None, **settings):
    return load_cohort("volume", dataset_dir, segment=True, **settings)
