import numpy as np
import pytest
from sklearn.metrics import auc, average_precision_score, roc_auc_score

from afpe_monai.analysis import plots
from afpe_monai.analysis.predictions import Predictions
from afpe_monai.tasks import Multiclass, Regression
from tests.analysis.examples import example


def panels(run, title):
    return next(section.figure.axes for section in plots.evaluation_plots(run) if section.title == title)


def test_curves_enclose_the_scores_in_their_titles():
    run = example("multiclass")
    panel = panels(run, "ROC curves")[1]
    area = roc_auc_score(run.true[:, 1], run.predicted[:, 1])
    assert auc(*panel.lines[0].get_data()) == pytest.approx(area)
    assert panel.get_title() == f"b\nAUROC {area:.3f}"

    run = example("multilabel")
    run.true[:, 0], run.true[:9, 1] = 0, np.nan
    recall, precision = panels(run, "Precision-recall curves")[0].lines[0].get_data()
    area = average_precision_score(run.true[9:, 1], run.predicted[9:, 1])
    assert -np.diff(recall) @ precision[:-1] == pytest.approx(area)


def test_the_confusion_matrix_has_the_truth_in_its_rows():
    one_hot = np.eye(2)
    run = Predictions(Multiclass(("a", "b")), list("xyz"), one_hot[[1, 1, 1]], one_hot[[0, 0, 1]])
    (panel,) = panels(run, "Confusion matrix")
    assert {text.get_position(): text.get_text() for text in panel.texts} == {(1, 0): "2", (1, 1): "1"}
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("Predicted", "True")


def test_the_truth_runs_across_a_scatter_plot():
    run = example("regression")
    points = panels(run, "Predicted against true")[2].collections[0].get_offsets()
    np.testing.assert_array_equal(points, np.c_[run.true[:, 2], run.predicted[:, 2]])


def test_bland_altmans_lines_are_the_bias_and_its_limits():
    run = Predictions(Regression(("y",)), list("abc"), np.c_[[11.0, 23, 35]], np.c_[[10.0, 20, 30]])
    heights = [line.get_ydata()[0] for line in panels(run, "Bland–Altman")[0].lines]
    assert heights == pytest.approx([3, 3 - 1.96 * 2, 3 + 1.96 * 2])


def test_learning_curves_skip_epochs_without_validation():
    history = [{"epoch": epoch, "loss": 1 / epoch, "scale_0": 1, "scale_1": 2} for epoch in (1, 2, 3)]
    history[1]["val_r2"] = 0.5
    drawn = {panel.get_title(): panel.lines for panel in plots.learning_curves(history)[0].figure.axes}
    assert {title: len(lines) for title, lines in drawn.items()} == {"loss": 1, "scales": 2, "val_r2": 1}
    assert drawn["val_r2"][0].get_xydata().tolist() == [[2, 0.5]]
