import math

import pytest

from afpe_monai.data.cohorts import load_cohort
from afpe_monai.data.sources.published import LT_FILES, LT_LABELS, read_nih
from afpe_monai.errors import InputError

NAMES = [f"{index // 2:08d}_00{index % 2}.png" for index in range(40)]


@pytest.fixture(params=["one folder", "numbered folders"])
def folder(request, tmp_path):
    for index, name in enumerate(NAMES):
        images = tmp_path / (
            "images" if request.param == "one folder" else f"images_00{index % 3 + 1}/images"
        )
        images.mkdir(parents=True, exist_ok=True)
        (images / name).touch()
    rows = "".join(f"{name},Pleural_Thickening|Edema,{int(name[:8])}\n" for name in NAMES)
    (tmp_path / "Data_Entry_2017.csv").write_text("Image Index,Finding Labels,Patient ID\n" + rows)
    return tmp_path


def write_lt(folder, **rows):
    """Label tables with the columns in reverse order, Atelectasis as given and No Finding empty."""
    for index, (split, file) in enumerate(LT_FILES.items()):
        lines = [",".join(["subj_id", *reversed(LT_LABELS), "id"])]
        for name, atelectasis in rows.get(split, [(NAMES[2 * index], "1")]):
            lines.append(",".join([str(index), "", *"0" * 18, atelectasis, name]))
        (folder / file).write_text("\n".join(lines))


def test_lt_labels_are_chosen_by_name_and_empty_is_unknown(folder):
    write_lt(folder)
    cohort = read_nih(folder, seed=0)
    (case,) = cohort.splits["val"]
    assert (cohort.name, cohort.task.outputs, cohort.generated_split) == ("nih-cxr-lt", LT_LABELS, False)
    assert (case.id, case.patient, case.target[:19]) == ("00000001_000.png", "00000001", (1, *[0] * 18))
    assert math.isnan(case.target[19])
    assert case.scan.is_file()


def test_settings_for_manifests_apply_or_are_refused(folder):
    write_lt(folder, val=[(NAMES[2], "")])
    unknown, positive = load_cohort("radiograph", folder).caveats
    assert (unknown, positive[-28:]) == ("4 empty cell(s) count as unknown.", "positive cases: Atelectasis.")
    assert load_cohort("radiograph", folder, blank="negative").splits["val"][0].target == (0,) * 20
    for name in ("blank", "uncertain", "channels", "patient_column"):
        with pytest.raises(InputError, match=f"--{name} has no effect"):
            load_cohort("radiograph", folder, dataset="nih-14", **{name: "negative"})


def test_the_problems_of_all_tables_are_listed_together(folder):
    write_lt(folder, train=[(NAMES[0], "2"), ("lost.png", "0"), (NAMES[0], "0")], val=[])
    (folder / LT_FILES["test"]).unlink()
    pattern = r"(?s)5 problems.*Atelectasis is '2'.*'lost.png'.*listed twice.*val.csv has no rows.*test.csv"
    with pytest.raises(InputError, match=pattern):
        read_nih(folder, seed=0)


def test_nih_14_is_split_by_patient(folder):
    cohort = read_nih(folder, seed=0)
    assert [len({case.patient for case in cases}) for cases in cohort.splits.values()] == [14, 3, 3]
    flags = dict(zip(cohort.task.outputs, cohort.splits["test"][0].target, strict=True))
    assert len(flags) == 14
    assert [name for name in flags if flags[name]] == ["Edema", "Pleural Thickening"]


def test_nih_14_honours_the_test_list(folder):
    write_lt(folder)
    (folder / "test_list.txt").write_text("\r\n".join(NAMES[:6]), encoding="utf-8-sig")
    cohort = read_nih(folder, seed=0, labels="nih-14")
    assert [case.id for case in cohort.splits["test"]] == NAMES[:6]
    assert [len(cases) for cases in cohort.splits.values()] == [28, 6, 6]


def test_wrong_folders_and_names_are_explained(folder):
    with pytest.raises(InputError, match="Did you mean 'nih-14'"):
        read_nih(folder, seed=0, labels="nih14")
    with pytest.raises(InputError, match="has no images"):
        read_nih(next(folder.glob("**/images")), seed=0)
    table = folder / "Data_Entry_2017.csv"
    table.write_text(table.read_text().replace("Edema", "Oedema", 1))
    with pytest.raises(InputError, match="line 2: Unknown finding 'Oedema'"):
        read_nih(folder, seed=0)
    table.unlink()
    with pytest.raises(InputError, match="has no Data_Entry_2017"):
        read_nih(folder, seed=0)


def test_the_real_tables(real_data):
    lt, own = (read_nih(real_data / "nih", seed=0, labels=labels) for labels in (None, "nih-14"))
    assert [len(cases) for cases in lt.splits.values()] == [1262, 311, 944]
    header = (real_data / "nih" / LT_FILES["test"]).read_text().splitlines()[0]
    assert lt.task.outputs == tuple(header.split(",")[1:-1])
    targets = {case.id: case.target for cases in own.splits.values() for case in cases}
    assert all(case.target[:14] == targets[case.id] for case in lt.splits["train"])
