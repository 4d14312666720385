from collections import Counter
from pathlib import Path

import pytest

from afpe_monai import InputError
from afpe_monai.data.cases import Case, Cohort
from afpe_monai.data.sources.splits import check_classes, hold_out, make_folds
from afpe_monai.tasks import Multiclass


def cohort(ill=10, cell=lambda patient, scan: "ABC"[patient % 3], order=1):
    """Forty patients with two scans each, and one more to test on."""
    cases = [
        Case(
            Path(f"/{patient}_{scan}"),
            (float(patient < ill), float(patient >= ill)),
            f"p{patient}",
            id=f"{patient}_{scan}",
            cells={"Site": cell(patient, scan)},
        )
        for patient in range(41)
        for scan in range(2)
    ]
    splits = {"train": cases[:60][::order], "val": cases[60:80], "test": cases[80:]}
    return Cohort("list", Multiclass(("ill", "well")), splits)


def ids(folds):
    return {name: [case.id for case in cases] for name, cases in folds.items()}


def test_folds_are_by_patient_and_stratified_whatever_the_order():
    folds = make_folds(cohort(), 5, seed=0)
    assert [Counter(case.target[0] for case in cases) for cases in folds.values()] == [{1: 4, 0: 12}] * 5
    assert sum(len({case.patient for case in cases}) for cases in folds.values()) == 40
    assert ids(make_folds(cohort(order=-1), 5, seed=0)) == ids(folds) != ids(make_folds(cohort(), 5, seed=1))


def test_a_fold_trains_and_validates_without_its_own_patients_or_the_test_split():
    parts = hold_out(cohort(), {"by": 5, "index": 3}, seed=0).splits
    patients = [{case.patient for case in cases} for cases in parts.values()]
    assert all(patients)
    assert sum(map(len, patients)) == len(set.union(*patients) - {"p40"}) == 40
    assert [case.id for case in parts["test"]] == ids(make_folds(cohort(), 5, seed=0))["3"]


def test_folds_follow_a_column_in_any_spelling():
    folds = make_folds(
        cohort(cell=lambda patient, scan: ["north", "South", "NORTH "][patient % 3]), "site", 0
    )
    assert [len(cases) for cases in folds.values()] == [54, 26]


@pytest.mark.parametrize(
    ("by", "cell", "message"),
    [
        ("site", lambda patient, scan: "AB"[scan if patient == 7 else patient % 2], "p7: A, B"),
        ("site", lambda patient, scan: "" if patient == 3 else "AB"[patient % 2], "3_0"),
        ("site", lambda *_: "A", "1 fold"),
        ("sight", lambda *_: "A", "Site"),
        (21, lambda *_: "A", "40 patients allow 2 to 20"),
    ],
)
def test_folds_that_cannot_be_are_refused(by, cell, message):
    with pytest.raises(InputError, match=message):
        make_folds(cohort(cell=cell), by, seed=0)


def test_a_class_with_fewer_patients_than_folds_is_named():
    with pytest.raises(InputError, match="ill: 4 patient"):
        check_classes(cohort(ill=4), make_folds(cohort(ill=4), 5, seed=0), are_drawn=True)
