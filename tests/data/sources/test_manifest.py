import logging
import math
import unicodedata

import numpy as np
import pytest

from afpe_monai.data.transforms import LoadScand
from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Multilabel, Regression, build_task
from tests.data.sources.manifests import cases, ids, manifest


def test_every_column_reaches_the_case(read, tmp_path):
    (tmp_path / "series" / "ct").mkdir(parents=True)
    cohort = read(
        "Image;Split;Patient ID;Mask;Mask Label;Spacing;Label;Age;Notes\n"
        ".\\series\\ct;Training;007;m.nii.gz;5;0,7 0,7 3;Liver;61;ok\n"
        "series/ct;train;007;m.nii.gz;1;;spleen;61;\n"
        "0.png;VALID;NA;;;;liver;40;\n"
        "1.png;test;9;;;;liver;50;\n"
    )
    assert cohort.task == Multiclass(("liver", "spleen"))
    assert ids(cohort) == {"train": ["series/ct#5", "series/ct#1"], "val": ["0.png"], "test": ["1.png"]}
    fields = dict(vars(cohort.splits["train"][0]))
    assert fields.pop("cells")["Age"] == "61"
    assert fields == {
        "id": "series/ct#5",
        "scan": tmp_path / "series" / "ct",
        "target": (1, 0),
        "patient": "007",
        "mask": tmp_path / "m.nii.gz",
        "label": 5,
        "spacing": (0.7, 0.7, 3),
        "channels": (),
        "label_map": None,
        "label_name": None,
        "segmentation": None,
        "covariates": {},
        "acquisition": None,
        "channel_names": (),
        "series": None,
        "unlabelled": (),
    }
    assert cohort.splits["val"][0].patient is None
    assert not cohort.generated_split


@pytest.mark.parametrize(
    ("columns", "rows", "default", "kind", "outputs", "first"),
    [
        ("organ", ["b x", "B_X", "a", "b x"], "regression", "multiclass", ("a", "b x"), (0, 1)),
        ("grade", ["10", "2.0", "2"], "multilabel", "multiclass", ("2", "10"), (0, 1)),
        ("grade", ["10", "2"], "regression", "regression", ("grade",), (10,)),
        ("size", ["1.5", "2"], "multiclass", "regression", ("size",), (1.5,)),
        ("size", ['"1.200,5"', '"1.207,5"'], "multiclass", "regression", ("size",), (1200.5,)),
        ("size", range(30, 70), "multiclass", "regression", ("size",), (30,)),
        ("sick", ["yes", "no"], "multiclass", "multiclass", ("no", "yes"), (0, 1)),
        ("sick", ["yes", "no", ""], "multilabel", "multilabel", ("sick",), (1,)),
        ("a,b", ["TRUE,", "no,1.0"], "regression", "multilabel", ("a", "b"), (1, math.nan)),
        ("a,b", ["1,0", "0,1"], "multiclass", "multiclass", ("a", "b"), (1, 0)),
        ("a,b", ["1,0", "0,1"], "multilabel", "multilabel", ("a", "b"), (1, 0)),
        ("a,b", ["1,1", "0,1"], "multiclass", "multilabel", ("a", "b"), (1, 1)),
        ("id,sex,a,b,notes", ["1,0,1,1,x", "0,1,0,1,"], "multilabel", "multilabel", ("a", "b"), (1, 1)),
        ("weight,label", ["70.5,x", "80,y"], "regression", "multiclass", ("x", "y"), (1, 0)),
    ],
)
def test_the_task_comes_from_the_data(read, columns, rows, default, kind, outputs, first):
    cohort = read(manifest(columns, rows), default)
    assert cohort.task == build_task(kind, outputs)
    np.testing.assert_array_equal(cases(cohort)[0].target, first)


def test_the_decision_is_logged_with_what_it_passed_over(read, caplog):
    caplog.set_level(logging.INFO)
    cohort = read(manifest("age,organ", ["1,liver", "2,liver", "3,livre"]))
    assert (
        "multiclass task from the column 'organ', with the outputs liver, livre. Not used: age."
        in caplog.text
    )
    assert "In the labels, only one row has the class livre." in cohort.caveats


@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ("age", ["61", "40"]),
        ("ef,weight", ["55.5,70", "40,80"]),
        ("a,b,weight", ["1,0,70", "0,1,80"]),
        ("a,b", ["1,", "0,"]),
        ("heart_index,machine", ["0.5,x", "0.6,y"]),
    ],
)
def test_unclear_targets_must_be_named(read, columns, rows):
    with pytest.raises(InputError, match=r"""--targets "\['"""):
        read(manifest(columns, rows))


def test_named_targets_are_read_in_that_order(read):
    cohort = read(manifest("Age,EF,weight", ["61,55.5,70", "40,30,80"]), targets=["ef", "age"])
    assert cohort.task == Regression(("EF", "Age"))
    assert cases(cohort)[0].target == (55.5, 61)


def test_a_hyphen_between_words_is_a_space_but_a_sign_is_not(read):
    cohort = read(manifest("label", ["kidney-left"] * 2 + ["Kidney Left", "HER2-", "HER2", "A-B", "AB"]))
    assert cohort.task.outputs == ("A-B", "AB", "HER2", "HER2-", "kidney-left")


def test_a_decathlon_entry_keeps_its_own_split(read):
    entries = [
        {"image": f"{i}.png", "label": i % 2} | ({"split": "test"} if i < 3 else {}) for i in range(20)
    ]
    assert ids(read({"training": entries}))["test"] == ["0.png", "1.png", "2.png"]


@pytest.mark.parametrize("text", ["0.7", "0,7", "0.7 mm", "7E-01"])
def test_one_spacing_serves_all_axes(read, text):
    (case,) = cases(read(manifest("spacing", [f'"{text}"']), needs_targets=False))
    scan = LoadScand("volume")({"image": np.zeros((2, 2, 2)), "spacing": case.spacing})["image"]
    assert scan.pixdim.tolist() == pytest.approx([0.7] * 3)


def test_a_column_called_group_can_be_the_target(read):
    cohort = read(manifest("group,patient", ["control,1", "sick,2"]), targets=["group"])
    assert [(case.target, case.patient) for case in cases(cohort)] == [((1, 0), "1"), ((0, 1), "2")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,label\n", "lists no images"),
        ("file,label\n0.png,a\n", "no column 'image'"),
        ("image\n0.png\n", "has no targets"),
        (manifest("label", ["a", "A"]), "only the class"),
        (manifest("label", [f"text {i}" for i in range(30)]), "too many classes"),
        (manifest("a,b", ["1,0", "0,1", "2,1"]), "line 4: a is '2'"),
        (manifest("ef", ["55.5", "5O", "40"]), "line 3: ef '5O' is not a number"),
        (manifest("ef", ["55.5", ""]), "line 3: ef has no value"),
        ([], "not a Decathlon list"),
        ({"training": [{"image": ["0.png", 1], "label": 0}]}, 'entry 1: "image" must be a path'),
        ({"labels": ["a"], "training": [{"image": "0.png", "label": 1}]}, "label 1 is not among"),
    ],
)
def test_an_unusable_manifest_is_explained(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_all_problems_are_listed_together(read):
    with pytest.raises(InputError) as caught:
        read("image,split,label\n0.png,train,a\n./0.png,test,b\nlost.png,tset,a\n1.png,val,\n,val,b\n")
    heading, *lines = str(caught.value).splitlines()
    assert "5 problems" in heading
    expected = [
        "3: 0.png is listed twice",
        "4: cannot find",
        "4: unknown split",
        "5: label has no",
        "6: image is",
    ]
    assert all(part in line for part, line in zip(expected, lines, strict=True))


@pytest.mark.parametrize(
    ("task", "columns", "row", "target"),
    [
        (Multiclass(("spleen", "liver", "heart")), "weight,organ", "70,Liver", (0, 1, 0)),
        (Multiclass(("0", "1", "2")), "smoker,label", "1,2.0", (0, 0, 1)),
        (Multiclass(("b", "a")), "a,b", "1,0", (0, 1)),
        (Multilabel(("b b", "a")), "A,extra,B_B", "1,1,0", (0, 1)),
        (Regression(("ef",)), "age,EF", "61,1", (1,)),
    ],
)
def test_a_trained_task_sets_kind_and_order(read, task, columns, row, target):
    cohort = read(manifest(columns, [row]), task=task)
    assert cohort.task == task
    assert cases(cohort)[0].target == target


def test_what_a_trained_task_does_not_know_is_refused(read):
    with pytest.raises(InputError, match="line 3: unknown class 'c'"):
        read(manifest("label", ["a", "c"]), task=Multiclass(("a", "b")))
    with pytest.raises(InputError, match="no column for the bundle's outputs b"):
        read(manifest("a", ["1"]), task=Multilabel(("a", "b")))


def test_evaluation_draws_the_split_that_training_drew(read):
    text = manifest("a,b", [f"{i % 2},{int(i % 4 < 2)}" for i in range(40)])
    assert ids(read(text)) == ids(read(text, task=Multilabel(("b", "a"))))


def test_without_targets_label_is_the_value_in_the_mask(read):
    cohort = read("image,label,age\nm.nii.gz,1,61\nm.nii.gz,2,61\n0.png,,40\n", needs_targets=False)
    found = [(case.id, case.label, case.target) for case in cases(cohort)]
    assert found == [("0.png", None, None), ("m.nii.gz#1", 1, None), ("m.nii.gz#2", 2, None)]


def test_one_image_with_two_masks_has_two_ids(read):
    cohort = read("image,mask,label\n0.png,1.png,a\n0.png,2.png,b\n")
    assert [case.id for case in cohort.splits["train"]] == ["0.png#1.png", "0.png#2.png"]


@pytest.mark.parametrize(
    "text", ["0.7x0.7x3", "0,7 × 0,7 × 3 mm", "[0.7, 0.7, 3]", "0.7,0.7,3", "0.7\\0.7\\3"]
)
def test_spacing_forms(read, text):
    cohort = read(manifest("spacing", [f'"{text}"']), needs_targets=False)
    assert cases(cohort)[0].spacing == (0.7, 0.7, 3)


def test_a_lone_comma_is_a_decimal_in_a_file_with_semicolons(read):
    assert cases(read("image;spacing;label\n0.png;1,5;a\n1.png;2;b\n"))[0].spacing == (1.5,)


@pytest.mark.parametrize("text", ["2,2", "0 1 1", "-1 1 1", "1 1 1 1", "thin"])
def test_bad_spacing_is_refused(read, text):
    with pytest.raises(InputError, match="line 2: spacing is"):
        read(manifest("spacing", [f'"{text}"']), needs_targets=False)


@pytest.mark.parametrize(("stored", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_match_in_either_form(read, tmp_path, stored, listed):
    image = tmp_path / unicodedata.normalize(stored, "ü.png")
    image.touch()
    cohort = read(unicodedata.normalize(listed, "image\nü.png\n"), needs_targets=False)
    assert cases(cohort)[0].scan.samefile(image)


def test_decathlon_classes_take_their_names(read):
    entries = [{"image": f"./{i}.png", "label": i % 2} for i in range(4)]
    lists = {"training": entries[:2], "validation": entries[2:3], "test": entries[3:]}
    cohort = read({"labels": {"0": "spleen", "1": "liver"}, **lists})
    assert cohort.task == Multiclass(("liver", "spleen"))
    assert ids(cohort) == {"train": ["0.png", "1.png"], "val": ["2.png"], "test": ["3.png"]}
    assert cases(cohort)[0].target == (0, 1)


def test_a_decathlon_label_list_is_one_output_each(read):
    training = [{"image": "0.png", "label": [1, None]}, {"image": "1.png", "label": [0, 1]}]
    cohort = read({"labels": ["mass", "edema"], "training": training})
    assert cohort.task == Multilabel(("mass", "edema"))
    np.testing.assert_array_equal(cases(cohort)[0].target, (1, math.nan))


def test_a_decathlon_download_has_masks_and_an_unlabelled_test_list(read, tmp_path):
    training = [{"image": f"./{i}.png", "label": "./m.nii.gz"} for i in range(20)]
    content = {"labels": {"0": "background", "1": "PZ"}, "training": training, "test": ["./30.png"]}
    cohort = read(content, needs_targets=False)
    assert [len(found) for found in cohort.splits.values()] == [14, 3, 3]
    assert {case.scan for case in cases(cohort)} == {tmp_path / "m.nii.gz"}
    assert "The list has 1 test images without a label, which are left out." in cohort.caveats
