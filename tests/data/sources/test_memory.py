import nibabel
import numpy as np
import pytest

from afpe_monai.data.cases import Case
from afpe_monai.data.cohorts import load_cohort
from afpe_monai.data.scan import Scan
from afpe_monai.data.sources.splits import write_split
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Multilabel, Regression
from tests.data.sources.manifests import cases, ids, marks


def cohort_of(given, **settings):
    return load_cohort("volume", manifest=given, **settings)


def scan(value):
    return Scan.from_array(np.full((6, 5, 4), value), spacing=(1, 1, 4))


def labels(value=3):
    return np.pad(np.full((2, 2, 2), value), [(1, 3), (1, 2), (1, 1)])


@pytest.mark.parametrize(
    ("targets", "task", "expected"),
    [
        (["benign", "Malignant", "Benign "], Multiclass(("Benign", "Malignant")), "10 01 10"),
        ([0, np.int64(1), 1], Multiclass(("0", "1")), "10 01 01"),
        ([1.234, np.float32(2.5), 3], Regression(("target",)), "1.234 2.5 3"),
        ([{"a": True, "b": 1}, {"b": 0, "a": 0}, {"a": 1}], Multilabel(("a", "b")), "11 00 1?"),
        ([["a"], {"a", "b"}, []], Multilabel(("a", "b")), "10 11 00"),
    ],
)
def test_the_task_comes_from_the_targets(targets, task, expected):
    cohort = cohort_of([Case(scan(index), target) for index, target in enumerate(targets)])
    assert (cohort.task, marks(cohort)) == (task, expected)
    assert [case.id for case in cases(cohort)] == ["0", "1", "2"]


def test_patients_and_copies_stay_together_and_a_saved_split_is_found_by_content(tmp_path):
    given = [Case(scan(index - (index % 4 == 2)), "ab"[index % 2], index // 2) for index in range(80)]
    cohort = cohort_of(given)
    assert [len({int(name) // 4 for name in part}) for part in ids(cohort).values()] == [14, 3, 3]
    write_split(tmp_path / "split.csv", cohort)
    assert ids(cohort_of(given, split_seed=1, split_file=tmp_path / "split.csv")) == ids(cohort)


def test_covariates_give_cells_and_a_split():
    known = [{"split": "train", "age": 61}, {"split": "val"}, {"split": "test", "age": np.nan}]
    cohort = cohort_of([Case(scan(i), i, covariates=each) for i, each in enumerate(known)])
    assert ids(cohort) == {"train": ["0"], "val": ["1"], "test": ["2"]}
    assert [case.cells["age"] for case in cases(cohort)] == ["61", "", ""]


def test_a_covariate_may_name_the_patient():
    given = [Case(scan(i), "ab"[i % 2], covariates={"PatID": i // 2, "code": i // 4}) for i in range(8)]
    for setting, patients in ((None, "00112233"), ("code", "00001111")):
        found = cases(cohort_of(given, patient_column=setting))
        assert "".join(case.patient for case in found) == patients
    with pytest.raises(InputError, match="needs a label map"):
        cohort_of(given, task="segmentation")


def test_named_scans_are_matched_by_name():
    given = [Case({"t1": "a1.nii", "t2": "a2.nii"}, "x"), Case({"t2": "b2.nii", "t1": "b1.nii"}, "y")]
    found = [(case.scan.name, case.channels[0].name) for case in cases(cohort_of(given))]
    assert found == [("a1.nii", "a2.nii"), ("b1.nii", "b2.nii")]


def test_a_label_map_is_an_array_a_scan_or_a_path(tmp_path):
    nibabel.save(nibabel.Nifti1Image(labels().astype(np.uint8), scan(0).affine), tmp_path / "labels.nii")
    targets = [labels(), scan(0).like(labels()), str(tmp_path / "labels.nii")]
    given = [Case(scan(index), target) for index, target in enumerate(targets)]
    cohort = cohort_of(given, structures={"liver": 3})
    assert (cohort.task.outputs, cohort.task.unit, marks(cohort)) == (("liver",), "ml", "8 8 8")
    np.testing.assert_array_equal(cases(cohort)[0].segmentation.affine, np.diag([-1, -1, 4, 1]))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "list of cases"),
        ([Case(scan(0)), Case(scan(1))], "no targets"),
        ([Case(scan(0), "a"), Case(scan(1), "b"), Case(scan(2))], "Case 2: target has no value"),
        ([Case(scan(0), "a", id="x"), Case(scan(1), "b", id="x")], "id 'x'"),
        ([Case(scan(0), labels()), Case(scan(1), "b")], "0 and 1 has a label map"),
        ([Case(scan(0), labels().T)], "Case 0: The label map has the shape"),
        ([Case(scan(0), labels(0.5))], "whole number"),
        ([Case({"t1": scan(0)}, "a"), Case({"t2": scan(1)}, "b")], "different scans"),
    ],
)
def test_unusable_cases_are_explained(given, message):
    with pytest.raises(InputError, match=message):
        cohort_of(given)
