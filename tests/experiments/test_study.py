import shutil

import pytest
from filelock import FileLock

from afpe_monai import InputError
from afpe_monai.cli import main
from afpe_monai.experiments.recipe import Checker, Recipe
from afpe_monai.experiments.study import list_variants, study
from afpe_monai.files import read_json, write_json
from afpe_monai.workflow import Bundle
from tests.experiments.killing import kill_midway, stalling_overlay
from tests.runs import evaluate, flags, tiny, train

ORGAN = "organ3d_afpe"


def recipe(*overlays, **settings):
    return Recipe.find(ORGAN, overlays, tiny(ORGAN, **settings))


def command(output, *options, **settings):
    return [
        "study",
        ORGAN,
        "--output",
        str(output),
        "--resamples",
        "20",
        *options,
        *flags(tiny(ORGAN, **settings)),
    ]


def attempts(output):
    return {log.parent.name: log.read_text().count("--- start ---") for log in output.glob("runs/*/log.txt")}


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A study that was killed in its second run and called again, and its record in between."""
    folder = tmp_path_factory.mktemp("killed")
    output, overlay = folder / "study", stalling_overlay(folder / "stall.json")
    options = [
        "--encodings",
        "none,afpe",
        "--ifpe-scales",
        "0.5",
        "--seeds",
        "3,4",
        "--overlay",
        str(overlay),
    ]
    kill_midway(command(output, *options), Bundle(output / "runs/afpe_seed3/bundle"))
    partial = read_json(output / "study.json")
    main(command(output, *options, "--jobs", "2"))
    return output, options, partial


def test_a_killed_study_finishes_without_repeating_a_run(killed):
    output, _, partial = killed
    assert [name for name, run in partial["runs"].items() if "metrics" in run] == ["none_seed3"]
    assert attempts(output) == {"none_seed3": 1, "afpe_seed3": 2, "none_seed4": 1, "afpe_seed4": 1}
    assert "Resuming after epoch 1 of 2" in (output / "runs/afpe_seed3/log.txt").read_text()
    runs = read_json(output / "study.json")["runs"]
    assert [run["seed"] for run in runs.values() if "metrics" in run] == [3, 3, 3, 4, 4, 4]
    assert runs["none_seed3"] == partial["runs"]["none_seed3"]
    assert runs["afpe_seed3"]["metrics"] != runs["afpe_seed4"]["metrics"]


def test_a_resumed_run_and_its_twin_equal_a_plain_training(killed, tmp_path):
    output, *_ = killed
    plain = train(ORGAN, tmp_path / "ifpe", encoding="ifpe", scales=0.5, seed=3)
    expected = evaluate(plain, tmp_path / "test")["metrics"]["auroc"]
    twin = read_json(output / "study.json")["runs"]["ifpe-0.5_seed3"]
    assert (twin["same_as"], twin["metrics"]["auroc"]) == ("afpe_seed3", expected)
    predictions = (output / "runs/afpe_seed3/test/predictions.csv").read_text()
    assert predictions == (tmp_path / "test/predictions.csv").read_text()


def test_the_record_names_no_folder_and_says_synthetic(killed):
    output, *_ = killed
    assert str(output.parent) not in (output / "study.json").read_text()
    assert "SYNTHETIC" in (output / "report.html").read_text()


def test_a_narrower_call_trains_nothing_and_loses_nothing(killed, tmp_path, capsys):
    source, options, _ = killed
    output = shutil.copytree(source, tmp_path / "moved")
    main(command(output, "--ifpe-scales", "0.5", "--seeds", "4", *options[-2:]))
    assert attempts(output) == attempts(source)
    assert read_json(output / "study.json")["runs"] == read_json(source / "study.json")["runs"]
    assert "std over seeds  std over cases" in capsys.readouterr().out


def test_changed_settings_are_refused(killed, tmp_path, capsys):
    output, options, _ = killed
    before = (output / "study.json").read_text()
    write_json(tmp_path / "variants.json", {"afpe": {"learning_rate": 0.1}})
    for arguments, message in [
        (command(output, *options, epochs=3), "epochs was 2, and is now 3"),
        (command(output, "--variants", str(tmp_path / "variants.json"), *options[-4:]), "another variant"),
    ]:
        with pytest.raises(SystemExit):
            main(arguments)
        assert message in capsys.readouterr().err
    assert (output / "study.json").read_text() == before


@pytest.mark.parametrize(
    "change",
    [{"amp": "always"}, {"calibration_temperature": 3}, {"sensitivity": 0.8}, {"num_workers": 1}],
    ids=str,
)
def test_rows_that_differ_in_a_setting_that_may_change_on_resuming_are_no_twins(change):
    checker = Checker(recipe())
    plain, changed = checker.check({}), checker.check(change)
    assert changed.digest == plain.digest
    assert not changed.trains_like(plain)


def test_a_row_that_was_taken_for_a_twin_is_trained(tmp_path):
    study(recipe(), tmp_path, {"single": {}, "half": {}}, seeds=[0], resamples=20)
    assert attempts(tmp_path) == {"single_seed0": 1}
    study(recipe(), tmp_path, {"single": {}, "half": {"amp": "always"}}, seeds=[0], resamples=20)
    assert attempts(tmp_path) == {"single_seed0": 1, "half_seed0": 1}
    record = read_json(tmp_path / "study.json")
    assert record["variants"]["half"] == {"amp": "always"}
    assert "same_as" not in record["runs"]["half_seed0"]


def test_a_failed_run_costs_only_itself_and_can_be_mended(tmp_path):
    variants = {"broken": {"finetune_from": str(tmp_path / "missing")}, "sound": {"learn_scales": True}}
    with pytest.raises(InputError, match=r"(?s)1 of 2 runs failed.*broken_seed0.*missing"):
        study(recipe(), tmp_path, variants, seeds=[0], resamples=20)
    assert "1 of 2 runs have not finished" in (tmp_path / "report.html").read_text()
    study(recipe(), tmp_path, variants | {"broken": {}}, seeds=[0], resamples=20)
    assert attempts(tmp_path) == {"broken_seed0": 2, "sound_seed0": 1}
    assert len(read_json(tmp_path / "study.json")["runs"]["sound_seed0"]["learned_scales"]) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--learning_rat", "1"], "Did you mean 'learning_rate'"),
        (["--network_def#num_layer", "1"], "num_layer"),
        (["--netwrk#depth", "1"], "netwrk"),
        (["--encodings", "afp"], "Did you mean 'afpe'"),
        (["--encoding", "spe"], "encoding is set for each run"),
        (["--overlay", "papr"], "Did you mean 'paper'"),
        (["--seed", "1"], "seed is set for each run"),
        (["--seeds", "0,x"], "seed must be"),
        (["--anisotropies", "0"], "anisotropy must be"),
        (["--anisotropies", "2", "--anisotropy", "3"], "anisotropy is set for each run"),
        (["--temperatures", "-1"], "temperature of spe must be"),
        (["--encodings", "afpe,none", "--temperature", "5"], "temperature has no effect"),
        (["--jobs", "0"], "jobs must be"),
        (["--resamples", "1"], "resamples must be"),
        (["--dataset_dir", "nowhere"], "does not exist"),
        (["--key_metric", "r2"], "Unknown multiclass metric 'r2'"),
    ],
)
def test_faults_are_found_before_anything_is_written(tmp_path, capsys, options, message):
    with pytest.raises(SystemExit):
        main([*command(tmp_path / "study"), *options])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "study").exists()


def test_folders_that_are_in_use_and_names_that_collide(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another study"):
        study(recipe(), tmp_path, {"a": {}})
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="which no study wrote"):
        study(recipe(), tmp_path, {"a": {}})
    with pytest.raises(InputError, match="differ only in case or punctuation"):
        study(recipe(), tmp_path, {"a/b": {}, "A b": {"epochs": 1}})


def test_rows():
    assert list(list_variants(recipe())) == ["afpe", "ifpe", "lfpe", "spe", "learnable", "none"]
    assert list_variants(recipe(), ["spe", "afpe"], [100, 1e4], [5]) == {
        "spe 100": {"encoding": "spe", "temperature": 100},
        "spe 10000": {"encoding": "spe", "temperature": 1e4},
        "afpe": {"encoding": "afpe"},
        "ifpe 5": {"encoding": "ifpe", "scales": 5},
    }


def test_stated_scales_go_to_afpe_alone():
    tuned = recipe(scales=[1, 1, 3])
    scales = {
        name: Checker(tuned).check(each).scales
        for name, each in list_variants(tuned, ["afpe", "ifpe", "spe"]).items()
    }
    assert scales == {"afpe": [1, 1, 3], "ifpe": [1, 1, 1], "spe": None}


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ({"scales": "times_anisotropy"}, {"scales": "over_anisotropy"}, True),
        (
            {"scales": "times_anisotropy", "anisotropy": 2},
            {"scales": "over_anisotropy", "anisotropy": 2},
            False,
        ),
        ({"encoding": "ifpe"}, {"encoding": "lfpe"}, False),
        ({"encoding": "none"}, {"encoding": "spe"}, False),
        ({"encoding": "ifpe", "scales": 0.5, "learn_scales": True}, {"learn_scales": True}, False),
        ({"finetune_from": "a/bundle"}, {"finetune_from": "b/bundle"}, False),
    ],
)
def test_which_runs_are_the_same(first, second, alike):
    checker = Checker(recipe())
    assert checker.check(first).trains_like(checker.check(second)) is alike
