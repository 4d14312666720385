import pytest

from afpe_monai.analysis.search import write_search_report


def search_record():
    trials = [
        {
            "number": number,
            "state": "complete",
            "scales": {"row": 1.0 + number, "column": 2.0},
            "scores": {"auprc": number / 10, **{f"auprc_{name}": float(name == best) for name in "ABC"}},
        }
        for number, best in enumerate("ABC")
    ]
    return {
        **dict.fromkeys(("bundle", "overlays", "settings", "data", "sampler", "synthetic")),
        "task": "multilabel",
        "metric": "auprc",
        "best": 2,
        "ranges": {"row": [1, 3], "column": [1, 3]},
        "trials": [*trials, {"number": 3, "state": "failed"}],
    }


@pytest.mark.parametrize(
    ("shapes", "text"),
    [({"A": 0.5, "B": 1, "C": 2}, "Best ratio against box shape"), ({"A": 1}, "No plot against box shape")],
)
def test_a_search_with_boxes(tmp_path, shapes, text):
    summary = write_search_report(search_record(), tmp_path, shapes)
    assert "3 complete, 1 failed" in summary
    assert "| 2 | complete | 3.0000 | 2.0000 | 0.2000 |" in (tmp_path / "tables/best.md").read_text()
    assert text in (tmp_path / "report.html").read_text()
