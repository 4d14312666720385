import logging

import pytest

from afpe_monai.errors import InputError
from afpe_monai.tasks import Multiclass, Multilabel, Regression
from tests.data.sources.manifests import cases, manifest, marks, touch

CHEXPERT = (
    "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Pneumonia\n"
    "0.png,F,61,Frontal,AP,1.0,,\n"
    "1.png,M,40,Lateral,,,1.0,\n"
    "2.png,F,55,Frontal,PA,,-1.0,1.0\n"
    "3.png,M,70,Frontal,AP,,0.0,-1.0\n"
)
FINDINGS = Multilabel(("Edema", "Mass"))
ROWS = "image_id,class_name,rad_id,x\n0,Mass,A,5\n0,Edema,A,9\n0,Mass,B,6\n1,Edema,A,7\n2,No finding,A,\n"


class Weighted(Multilabel):
    pass


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO)


@pytest.mark.parametrize(
    ("blank", "uncertain", "expected"),
    [
        (None, None, "1?? ?1? ??1 ?0?"),
        ("negative", None, "100 010 0?1 00?"),
        ("negative", "positive", "100 010 011 001"),
        ("unknown", "negative", "1?? ?1? ?01 ?00"),
        ("positive", "unknown", "111 111 1?1 10?"),
    ],
)
@pytest.mark.parametrize("task", [None, Multilabel(("No Finding", "Edema", "Pneumonia"))])
def test_chexpert_is_read_as_the_settings_say(read, caplog, task, blank, uncertain, expected):
    cohort = read(CHEXPERT, "multilabel", task=task, blank=blank, uncertain=uncertain)
    assert (cohort.task, marks(cohort)) == (Multilabel(("No Finding", "Edema", "Pneumonia")), expected)
    assert f"6 empty cell(s) count as {blank or 'unknown'}." in caplog.text
    assert f"2 -1 cell(s) count as {uncertain or 'unknown'}." in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CHEXPERT, "No Finding, Pneumonia"),
        (manifest("a,b", ["1,-1", "-1,1", "-1,-1"]), "a, b"),
        (manifest("a,b", ["1,0", "1,1"]), "a"),
        (manifest("label", ["a|b", "a", ""]), "a"),
    ],
)
def test_a_finding_with_only_positives_is_a_caveat(read, text, message):
    assert any(each.endswith(f"only positive cases: {message}.") for each in read(text).caveats)


def test_na_stays_unknown_where_blanks_are_negative(read, caplog):
    assert marks(read(manifest("a,b", ["1,", "NA,1", ",0"]), blank="negative")) == "10 ?1 00"
    assert "1 NA cell(s) count as unknown" in caplog.text
    assert "only positive" not in caplog.text


@pytest.mark.parametrize(
    ("rows", "default", "options", "outputs", "expected"),
    [
        (["1", "-1", "0", ""], "multilabel", {}, ("a",), "1 ? 0 ?"),
        (["1", "-1", "0"], "multiclass", {"uncertain": "positive"}, ("a",), "1 1 0"),
        (["1", ""], "multiclass", {"blank": "negative"}, ("a",), "1 0"),
        (["1", "-1", "0"], "multilabel", {}, ("-1", "0", "1"), "001 100 010"),
        (["positive", "negative"], "multilabel", {}, ("negative", "positive"), "01 10"),
    ],
)
def test_a_lone_column_is_a_finding_or_classes(read, rows, default, options, outputs, expected):
    cohort = read(manifest("a", rows), default, **options)
    assert (cohort.task.outputs, marks(cohort)) == (outputs, expected)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (manifest("label", "ab"), {"blank": "negative"}),
        (manifest("a,b", ["1,1", "0,0"]), {"blank": "negative"}),
        (manifest("a,b", ["1,1", "0,0"]), {"uncertain": "negative"}),
        (manifest("label", ["a|b", "a"]), {"uncertain": "negative"}),
        (manifest("label", "12"), {"task": "multiclass", "needs_targets": False}),
    ],
)
def test_a_setting_without_effect_is_refused(read, text, options):
    with pytest.raises(InputError, match=f"--{next(iter(options))} has no effect"):
        read(text, **options)


def test_the_settings_of_training_do_not_hinder_evaluation(read):
    assert marks(read(manifest("Edema,Mass", ["1,0"]), task=FINDINGS, blank="negative")) == "10"


@pytest.mark.parametrize(
    "both", ["Mass|Edema", "Mass; edema", '"Edema, Mass"', "\"['Mass', 'Edema']\"", '"Mass\nEdema"']
)
@pytest.mark.parametrize("task", [None, "multilabel", FINDINGS])
def test_lists_of_findings(read, task, both):
    text = manifest("label", ["Mass", "Edema", both, "No Finding", "", "Edema"])
    cohort = read(text, task=task)
    assert (cohort.task, marks(cohort)) == (FINDINGS, "01 10 11 00 ?? 10")
    assert marks(read(text, task=task, blank="negative")) == "01 10 11 00 00 10"


def test_a_comma_inside_a_name_does_not_make_a_list(read):
    text = manifest("label", ['"Tumour, benign"', "Tumour", "Cyst"])
    assert read(text).task == Multiclass(("Cyst", "Tumour", "Tumour, benign"))
    assert "'Tumour, benign' is taken as one class." in read(text).caveats
    assert read(text, task="multilabel").task.outputs == ("benign", "Cyst", "Tumour")
    assert marks(read(text, task=Multilabel(("Tumour, benign", "Tumour", "Cyst")))) == "100 010 001"
    assert read(manifest("label", ['"Mass, old|Cyst"', "Cyst"])).task.outputs == ("Cyst", "Mass, old")


@pytest.mark.parametrize("remark", ["Mass; see report", '"Mass\nsee report"'])
def test_a_remark_in_one_cell_does_not_turn_classes_into_findings(read, caplog, remark):
    assert type(read(manifest("label", ["Mass", "Cyst", remark])).task) is Multiclass
    assert "is taken as one class" in caplog.text


def test_a_full_stop_makes_no_new_class(read):
    assert marks(read(manifest("label", ["liver", "Liver.", "spleen"]))) == "10 10 01"


def test_an_empty_column_is_a_finding_once_blanks_have_a_meaning(read):
    cohort = read(manifest("split,a,b", [",1,", ",,"]), blank="negative")
    assert (cohort.task, marks(cohort)) == (Multilabel(("a", "b")), "10 00")


def test_a_trained_bundle_reads_lists_by_its_own_outputs(read, caplog):
    text = manifest("age,findings", ["1,Mass|Cyst", "2,none", "3,Cyst"])
    assert marks(read(text, task=Multilabel(("No Finding", "Mass", "Edema")))) == "010 100 000"
    assert "The bundle does not predict Cyst" in caplog.text


def test_a_decathlon_label_may_list_findings(read):
    labels = [["Mass"], ["Mass", "Edema"], []]
    cohort = read({"training": [{"image": f"{i}.png", "label": label} for i, label in enumerate(labels)]})
    assert (cohort.task, marks(cohort)) == (FINDINGS, "01 11 00")


@pytest.mark.parametrize(
    ("default", "task"),
    [("multiclass", "multilabel"), ("multiclass", FINDINGS)],
)
def test_a_row_for_each_finding(tmp_path, read, default, task):
    touch(tmp_path, "scans/a0.png", "scans/a1.png", "scans/a2.png")
    cohort = read(ROWS.replace("\n", "\na").removesuffix("a"), default, task=task)
    assert (cohort.task, marks(cohort)) == (FINDINGS, "11 10 00")
    assert [(case.id, case.scan) for case in cases(cohort)][1] == ("a1", tmp_path / "scans" / "a1.png")


def test_a_variant_of_a_task_reads_the_same_forms(read):
    cohort = read(ROWS, task=Weighted(FINDINGS.outputs))
    assert (type(cohort.task), marks(cohort)) == (Weighted, "11 10 00")


@pytest.mark.parametrize("task", [None, Multiclass(("no", "yes")), Multiclass(("0", "1"))])
def test_spellings_of_yes_and_no_are_two_classes(read, task):
    cohort = read(manifest("label", ["yes", "1", "no", "0", "TRUE", "neg"]), task=task)
    assert (cohort.task, marks(cohort)) == (task or Multiclass(("no", "yes")), "01 01 10 10 01 10")


def test_spellings_of_yes_beside_other_classes_draw_a_warning(read, caplog):
    assert len(read(manifest("label", ["yes", "1", "no", "maybe"])).task.outputs) == 4
    assert "1, no, yes are separate classes" in caplog.text


@pytest.mark.parametrize(
    ("cells", "first"),
    [(["1.200,5", "1.207,5"], 1200.5), (["1,200.5", "7"], 1200.5), (["1 200", "1 207"], 1200)],
)
def test_numbers_with_thousands_are_measurements(read, cells, first):
    cohort = read(manifest("label", [f'"{cell}"' for cell in cells]))
    assert (cohort.task, cases(cohort)[0].target) == (Regression(("label",)), (first,))


def test_minus_one_on_a_longer_scale_is_a_measurement(read):
    assert marks(read(manifest("a,b", ["-2,-1", "-1,0"]), targets=["a", "b"])) == "-2-1 -10"


def test_class_ids_with_gaps_are_classes_once_the_task_is_stated(read, caplog):
    numbers = [number for number in range(1, 33) if number not in (5, 9)]
    assert read(manifest("label", numbers)).task == Regression(("label",))
    assert "If they are classes, give --task multiclass" in caplog.text
    cohort = read(manifest("label", numbers), task="multiclass")
    assert cohort.task == Multiclass(tuple(map(str, numbers)))
    assert {case.id: case.target.index(1) for case in cases(cohort)} == {f"{i}.png": i for i in range(30)}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CHEXPERT, {"blank": "negativ"}, "--blank 'negativ'. Did you mean 'negative'"),
        (manifest("a,b", ["-1,-1", "-1,-1", "-1,2"]), {}, "line 4: b is '2'"),
        (manifest("label", ['"1,000"', '"2,000"']), {}, "could be a decimal or thousands"),
        (manifest("label", ["a|b", ""]), {"blank": "positive"}, "cannot be positive"),
        (manifest("label", ["", ""]), {"task": "multiclass"}, "has no values under label"),
        (manifest("label", ["x|y"]), {"task": FINDINGS}, "no column for the bundle's outputs Edema, Mass"),
        (ROWS + "2,Mass,R2,4\n", {"task": "multilabel"}, "line 6: this case has both No finding and Mass"),
        (ROWS, {}, "listed twice.*--task multilabel"),
        (manifest("label", "abab") + "0.png,b\n", {}, "line 6: 0.png is listed twice"),
        ("image,split,label\n0,train,a\n0,test,b\n", {"task": "multilabel"}, "listed twice"),
        (
            "image,label,seen\n0,a,1\n0,b,0\n1,a,0\n1,b,1\n",
            {"task": "multilabel"},
            "seen may say that some are absent",
        ),
    ],
)
def test_doubtful_labels_are_refused(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **{"default_kind": "multilabel"} | options)
