import math
import sys
from contextlib import closing

import optuna
import pytest

from afpe_monai import InputError, experiments, load_bundle
from afpe_monai.cli import main
from afpe_monai.experiments.recipe import Checker, Recipe
from afpe_monai.experiments.tune import Search, Storage, find_space, run_trial, tune
from afpe_monai.files import read_json
from afpe_monai.workflow import Bundle
from tests.experiments.killing import kill_midway, stalling_overlay
from tests.runs import assert_same_weights, evaluate, flags, tiny, train

ORGAN = "organ3d_afpe"


def recipe(name=ORGAN, **settings):
    return Recipe.find(name, [], tiny(name, **settings))


def command(output, *options):
    return ["tune", ORGAN, "--output", str(output), *flags(tiny(ORGAN)), *options]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A search that was killed in its second trial and called again, and its trials in between."""
    folder = tmp_path_factory.mktemp("killed")
    output, overlay = folder / "search", stalling_overlay(folder / "stall.json")
    arguments = command(output, "--trials", "4", "--overlay", str(overlay))
    kill_midway(arguments, Bundle(output / "trials/1/bundle"))
    before = Storage(output).study().trials
    main([*arguments, "--jobs", "2"])
    return output, arguments, before


def test_a_killed_search_finishes_without_repeating_a_trial(killed):
    output, _, before = killed
    assert [trial.state.name for trial in before] == ["COMPLETE", "RUNNING"]
    trials = read_json(output / "search.json")["trials"]
    assert [trial["state"] for trial in trials] == ["complete"] * 4
    assert trials[1]["scales"] == before[1].user_attrs["scales"]
    logs = [(output / f"trials/{number}/log.txt").read_text() for number in range(4)]
    assert [log.count("Epoch 1/2") for log in logs] == [1] * 4
    assert "Resuming after epoch 1 of 2" in logs[1]
    drawn = [scale for trial in trials for scale in trial["scales"].values()]
    assert len(set(drawn)) == 8
    assert all(0.1 <= scale <= 2 for scale in drawn)


def test_the_overlay_trains_the_best_trial_again_and_its_scores_are_of_validation(killed, tmp_path):
    output, *_ = killed
    best = max(read_json(output / "search.json")["trials"], key=lambda trial: trial["scores"]["auroc"])
    again = train(ORGAN, tmp_path / "again", output / "best_scales.json")
    assert_same_weights(again, Bundle(output / f"trials/{best['number']}/bundle"))
    plane, depth = best["scales"]["x=y"], best["scales"]["z"]
    assert load_bundle(again.root).positions.encoding.scales.tolist() == pytest.approx([plane, plane, depth])
    metrics = evaluate(again, tmp_path / "val", split="val")["metrics"]
    assert best["scores"] == {name: estimate["value"] for name, estimate in metrics.items()}
    assert {read_json(path)["split"] for path in output.rglob("metrics.json")} == {"val"}


def test_the_report(killed):
    page = (killed[0] / "report.html").read_text()
    assert all(text in page for text in ("SYNTHETIC", "Search landscape", "Best ratio of each class"))


@pytest.mark.parametrize(("options", "name"), [(["--high", "3"], "ranges"), (["--epochs", "3"], "epochs")])
def test_changed_settings_are_refused(killed, capsys, options, name):
    with pytest.raises(SystemExit):
        main([*killed[1], *options])
    assert f"other settings: {name} was" in capsys.readouterr().err


def test_failed_trials_are_replaced_by_the_next_call(tmp_path):
    with pytest.raises(InputError, match="2 of 2 trials failed"):
        tune(recipe(loss={"_target_": "NoSuchLoss"}), tmp_path, trials=2)
    assert not (tmp_path / "best_scales.json").exists()
    tune(recipe(), tmp_path, trials=1)
    states = [trial["state"] for trial in read_json(tmp_path / "search.json")["trials"]]
    assert states == ["failed", "failed", "complete"]


def test_workers_share_the_trials_and_take_over_only_abandoned_ones(tmp_path):
    with closing(Storage(tmp_path)) as first, closing(Storage(tmp_path)) as second:
        first.open("mae")
        second.open("mae")
        assert [first.claim(3), second.claim(3), first.claim(3), second.claim(3)] == [0, 1, 2, None]
        first.study().tell(0, 1.0)
        first.close()
        assert [second.claim(3), second.claim(3)] == [2, None]
        assert second.study().direction.name == "MINIMIZE"


@pytest.mark.parametrize(("sampler", "state", "epochs"), [("tpe", "PRUNED", 1), ("random", "COMPLETE", 2)])
def test_only_tpe_stops_a_trial_that_falls_behind(tmp_path, sampler, state, epochs):
    space, _ = find_space(Checker(recipe()), None, None, False)
    with closing(Storage(tmp_path)) as storage:
        storage.open("auroc")
        storage.study().add_trials([optuna.create_trial(value=1, intermediate_values={1: 1})] * 5)
        run_trial(Search(recipe(), space, "auroc", sampler, 0), tmp_path, storage.claim(6))
        assert storage.study().trials[5].state.name == state
    assert len(Bundle(tmp_path / "trials/5/bundle").history()) == epochs


@pytest.mark.parametrize(
    ("name", "settings", "names"),
    [
        (ORGAN, {"tied_axes": []}, ["x", "y", "z"]),
        (ORGAN, {"encoding": "ifpe"}, ["x=y=z"] * 3),
        ("echonet_afpe", {}, ["time", "row=column", "row=column"]),
    ],
)
def test_tied_axes_share_a_scale(name, settings, names):
    space, _ = find_space(Checker(recipe(name, **settings)), None, None, False)
    assert (space.names, space.ranges) == (names, {name: [0.1, 2] for name in names})


def test_a_range_of_lengths():
    space, _ = find_space(Checker(recipe(coordinates="physical")), "5 mm", "10 cm", True)
    assert space.ranges["z"] == pytest.approx([1 / (200 * math.pi), 1 / (10 * math.pi)], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sampler", "tp"], "Did you mean 'tpe'"),
        (["--trials", "0"], "trials must be"),
        (["--temperature", "5"], "temperature has no effect"),
        (["--finetune_from", "organ3d_afpe"], "nothing to search"),
        (["--log", "false"], "log must be"),
        (["--scales", "1"], "scales is set for each run"),
        (["--encoding", "spe"], "has no scales"),
        (["--encoding", "lfpe"], "fixed scales"),
        (["--coordinates", "physical"], "give a range"),
        (["--low", "0"], "positive"),
        (["--low", "2"], "nothing to search"),
        (["--low", "[0.1,0.2,0.1]"], "need the same range"),
        (["--tied_axes", "[0,3]"], "must lie between"),
    ],
)
def test_faults_are_found_before_anything_is_written(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        main(command(tmp_path / "search", *options))
    assert message in capsys.readouterr().err
    assert not (tmp_path / "search").exists()


def test_a_missing_optuna_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    monkeypatch.delitem(sys.modules, "afpe_monai.experiments.tune")
    monkeypatch.delattr(experiments, "tune")
    with pytest.raises(SystemExit):
        main(command(tmp_path))
    assert 'pip install ".[tune]"' in capsys.readouterr().err
