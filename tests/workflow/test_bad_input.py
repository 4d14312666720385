import shutil

import pytest
import torch
from monai.bundle import run

from afpe_monai import InputError, load_bundle
from afpe_monai.workflow import Bundle
from tests.runs import bundle_command, configs, evaluate, infer, train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train("organ3d_afpe", tmp_path_factory.mktemp("run"), epochs=1)


@pytest.fixture
def copy(trained, tmp_path):
    return Bundle(shutil.copytree(trained.root, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epocs": 3}, "Unknown setting 'epocs'. Did you mean 'epochs'"),
        ({"amp": "false"}, "amp must be True or False"),
        ({"epochs": 0}, "epochs must be a whole number above 0"),
        ({"encoding": "afp"}, "Did you mean 'afpe'"),
        ({"scales": [1, 2]}, "2 scales for 3 axes"),
        ({"scales": [1, 1, -2]}, "positive, finite"),
        ({"scales": "20 mm"}, "need coordinates 'physical'"),
        ({"image_size": 1024}, "67,108,864 tokens, over the limit"),
        ({"max_grad_norm": -1}, "max_grad_norm must be a number above 0"),
        ({"window": [400, 40]}, "window must be .*two rising numbers"),
        ({"device": "cuda:99"}, "not available"),
        ({"key_metric": "aurok"}, "Did you mean 'auroc'"),
        ({"dataset_dir": "nowhere"}, "nowhere does not exist"),
        ({"dataset_dir": "."}, "has no organmnist3d.npz. Add --download True"),
        ({"finetune_from": "organ3d"}, "Did you mean 'organ3d_afpe'"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_written(settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        train("organ3d_afpe", tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_prints_one_line_and_fails(tmp_path):
    (config,) = configs("feret_mlp", "train")
    done = bundle_command("run", "training", "--config_file", config, "--amp", "false", cwd=tmp_path)
    assert done.returncode == 1
    assert (
        done.stderr == "Error: amp must be True or False, with a capital, or auto or always; got 'false'.\n"
    )


def test_run_train_is_not_taken_for_a_training(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'training'"):
        run("train", config_file=configs("feret_mlp", "train"), output_dir=str(tmp_path))


def test_a_run_is_replaced_only_when_asked(copy):
    before = copy.weights.read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        train("organ3d_afpe", copy.root, seed=1)
    assert copy.weights.read_bytes() == before
    assert train("organ3d_afpe", copy.root, seed=1, overwrite=True).weights.read_bytes() != before


def test_a_folder_with_other_files_is_never_overwritten(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "mine.pt").write_text("precious")
    with pytest.raises(InputError, match="which no run wrote"):
        train("organ3d_afpe", tmp_path, overwrite=True)


def test_an_evaluation_keeps_another_report(trained, tmp_path):
    (tmp_path / "report.html").write_text("a study's")
    with pytest.raises(InputError, match="which no evaluation wrote"):
        evaluate(trained, tmp_path, overwrite=True)


def test_a_shipped_bundle_is_never_the_output():
    with pytest.raises(InputError, match="Choose another folder"):
        train("organ3d_afpe", Bundle.find("feret_mlp").root, overwrite=True)


def test_settings_that_the_weights_fix_cannot_be_changed(trained, tmp_path):
    with pytest.raises(InputError, match="scales is fixed by the trained weights"):
        evaluate(trained, tmp_path, scales=2)


def test_mismatched_weights_are_refused(trained, tmp_path):
    with pytest.raises(InputError, match="does not fit the network: its cls_token is"):
        evaluate(trained, tmp_path, **{"network_def#hidden_size": 36})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "has no weights"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "is damaged"),
        (lambda path: torch.save({"model": torch.load(path)}, path), "not a bare state dict"),
        (lambda path: torch.save({"head.bias": torch.tensor(torch.nan)}, path), "NaN or infinite"),
    ],
)
def test_unusable_weights_are_refused(copy, damage, message):
    damage(copy.weights)
    with pytest.raises(InputError, match=message):
        load_bundle(copy.root)


def test_weights_never_run_code(copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"head.bias": Payload()}, copy.weights)
    with pytest.raises(InputError, match="more than tensors"):
        load_bundle(copy.root)
    assert not (tmp_path / "ran").exists()


def test_inference_without_inputs_fails(trained, tmp_path):
    with pytest.raises(InputError, match="Found no volume"):
        infer(trained, tmp_path, tmp_path / "out")


def test_odd_folder_names_stay_text(tmp_path, monkeypatch):
    folder = "$run/@run/run #1/a,b ü/1e3"
    monkeypatch.chdir(tmp_path)
    trained = train("feret_mlp", tmp_path / folder, epochs=1)
    assert evaluate(trained, tmp_path / folder / folder)["metrics"]["mae"]["value"] > 0
