import pytest

from afpe_monai.data.sources.published import read_echonet
from afpe_monai.errors import InputError
from afpe_monai.tasks import Regression

HEADER = "FileName,EF,FrameHeight,FrameWidth,Split\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "Videos").mkdir()
    for name in ("0X1A.avi", "0X2B.avi", "0X3C.AVI", "0X4D.avi", "0X5E.avi"):
        (tmp_path / "Videos" / name).touch()

    def read(text):
        (tmp_path / "FileList.csv").write_text(text)
        return read_echonet(tmp_path)

    return read


@pytest.mark.parametrize("marks", [",.", ";,"])
def test_names_match_with_and_without_a_suffix(read, tmp_path, marks):
    text = HEADER + "0X1A,55.5,112,112,TRAIN\n0X2B.avi,40,112.0,112,VAL\n0X3C,61.25,112,112,test\n"
    cohort = read(text.translate(str.maketrans(",.", marks)).replace(",avi", ".avi"))
    assert cohort.task == Regression(("ef",))
    found = [(split, case.id, case.target) for split, cases in cohort.splits.items() for case in cases]
    assert found == [
        ("train", "0X1A.avi", (55.5,)),
        ("val", "0X2B.avi", (40,)),
        ("test", "0X3C.AVI", (61.25,)),
    ]
    assert cohort.splits["val"][0].scan == tmp_path / "Videos" / "0X2B.avi"


def test_each_row_left_out_is_reported_with_its_reason(read, caplog):
    rows = "0X1A,55,112,112,TRAIN\n0X2B,55,768,1024,VAL\n0X3C,,112,112,VAL\n0X4D,55,112,112,OTHER\n"
    lost = "".join(f"lost{index},55,112,112,TEST\n" for index in range(30))
    cohort = read(HEADER + rows + "0X5E,550,112,112,TEST\n" + lost)
    assert [len(cases) for cases in cohort.splits.values()] == [1, 0, 0]
    heading, *lines = caplog.messages[0].splitlines()
    assert "34 of 35" in heading
    reasons = [
        "listed as 768x1024",
        "EF '' is not",
        "split 'OTHER'",
        "EF '550' is not",
        *["no such video"] * 30,
    ]
    assert all(reason in line for reason, line in zip(reasons, lines, strict=True))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0X1A,55,112,112,TRAIN\n0X1A.avi,55,112,112,TEST\n", "line 3: 0X1A.avi is listed twice"),
        ("0X1A,0.55,112,112,TRAIN\n", "Give it in percent"),
        ("lost,55,112,112,TRAIN\n", "(?s)No row can be used.*no such video"),
    ],
)
def test_an_unusable_list_is_refused(read, rows, message):
    with pytest.raises(InputError, match=message):
        read(HEADER + rows)


def test_a_missing_videos_folder_is_named(tmp_path):
    (tmp_path / "FileList.csv").write_text(HEADER)
    with pytest.raises(InputError, match="no folder Videos"):
        read_echonet(tmp_path)
