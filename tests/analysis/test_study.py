from afpe_monai.analysis.study import list_entries, spread_plot, write_study_report
from tests.analysis.examples import study_record


def test_the_two_spreads_stand_apart_and_gaps_are_not_averaged_away(tmp_path):
    summary = write_study_report(study_record(), tmp_path)
    assert (tmp_path / "tables/r2.md").read_text().splitlines()[2:] == [
        "| 1 | afpe | 3 | 0.7000 | 0.1000 | 0.0200 |",
        "| 1 | spe | 2 | n/a | n/a | n/a |",
        "| 4 | afpe | 1 | 0.5000 | n/a | 0.0400 |",
        "| 4 | spe | 0 | n/a | n/a | n/a |",
    ]
    assert "1 of 7 runs have not finished" in summary


def test_the_plot_has_a_point_for_each_seed():
    first, second = spread_plot(list_entries(study_record()), "r2").axes
    assert (first.get_title(), second.get_title()) == ("anisotropy 1", "anisotropy 4")
    assert first.lines[1].get_xydata().tolist() == [[0.6, 0], [0.7, 0], [0.8, 0]]
