import json

import numpy as np
import pytest
import torch
from PIL import Image

from afpe_monai import InputError, Predictor, load_bundle
from afpe_monai.analysis.predictions import read_predictions
from tests.data.readers.builders import cut, movie, write_nifti, write_video
from tests.runs import bundle_command, configs, evaluate, flags, infer, tiny, train

CASES = 24


def write_scans(folder, kind):
    """Files of differing size and spacing, and the rows of their manifest."""
    random, rows = np.random.default_rng(0), []
    for row in range(CASES):
        size = 6 + row % 5
        if kind == "radiograph":
            file = folder / f"{row}.png"
            Image.fromarray(random.integers(0, 255, (4 * size, 30), dtype=np.uint8)).save(file)
        elif kind == "video":
            file = write_video(folder / f"{row}.avi", movie(2 * size, 16, 16), fps=25 + row)
        else:
            values = random.integers(0, 255 if kind == "volume" else 2, (9, 8, size), dtype=np.uint8)
            file = write_nifti(folder / f"{row}.nii.gz", values, (1, 1, 1 + row % 3))
        target = 40.5 + row if kind == "video" else ["cyst", "$tumour"][row // 2 % 2]
        rows.append({"image": file.name, "patient": f"P{row // 2}"})
        if kind != "mask":
            rows[-1]["ef" if kind == "video" else "label"] = target
    return rows


def write_manifest(folder, kind):
    rows = write_scans(folder, kind)
    lines = [";".join(rows[0]), *(";".join(map(str, row.values())) for row in rows)]
    (folder / "list.csv").write_text("\n".join(lines), encoding="utf-8-sig")
    return str(folder / "list.csv")


@pytest.mark.parametrize(
    ("name", "kind", "outputs"),
    [
        ("organ3d_afpe", "volume", ("$tumour", "cyst")),
        ("chestx_afpe", "radiograph", ("$tumour", "cyst")),
        ("echonet_afpe", "video", ("ef",)),
        ("feret_mlp", "mask", ("min", "max")),
    ],
)
def test_any_bundle_trains_from_a_manifest_and_keeps_its_split(name, kind, outputs, tmp_path):
    trained = train(name, tmp_path / "run", manifest=write_manifest(tmp_path, kind), split_seed=3, epochs=1)
    assert trained.task.outputs == outputs
    assert not trained.synthetic

    saved = np.loadtxt(trained.split_file, dtype=str, delimiter=",", skiprows=1).tolist()
    assert len(saved) == CASES
    assert len({(split, group) for _, split, group, *_ in saved}) == CASES // 2
    evaluate(trained, tmp_path / "out")
    scored = read_predictions(tmp_path / "out" / "predictions.csv")
    assert set(scored.ids) == {case for case, split, *_ in saved if split == "test"}


@pytest.mark.slow
def test_freshly_decoded_videos_load_in_worker_processes(tmp_path):
    settings = tiny("echonet_afpe", manifest=write_manifest(tmp_path, "video"), num_workers=2, epochs=1)
    (config,) = configs("echonet_afpe", "train")
    done = bundle_command("run", "training", "--config_file", config, *flags(settings), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "runs/echonet_afpe/models/model.pt").is_file()


def test_a_decathlon_list_trains(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"training": write_scans(tmp_path, "volume")}))
    trained = train("organ3d_afpe", tmp_path / "run", manifest=str(tmp_path / "dataset.json"), epochs=1)
    assert trained.task.outputs == ("$tumour", "cyst")


def test_physical_coordinates_train_on_mixed_sizes_and_ask_for_spacing(tmp_path):
    manifest = write_manifest(tmp_path, "volume")
    settings = {"coordinates": "physical", "scales": "4 mm", "learn_scales": True, "image_size": 12}
    trained = train("organ3d_afpe", tmp_path / "run", manifest=manifest, **settings)
    last = trained.history()[-1]
    assert last["scale_0"] == last["scale_1"] != last["scale_2"]

    evaluate(trained, tmp_path / "padded", split="all")
    padded = read_predictions(tmp_path / "padded/predictions.csv")
    single = Predictor(trained.root).predict([tmp_path / name.rpartition("/")[2] for name in padded.ids])
    np.testing.assert_allclose(padded.predicted, single.predicted, atol=1e-6)

    np.save(tmp_path / "bare.npy", np.random.default_rng(0).integers(0, 255, (9, 8, 6), np.uint8))
    with pytest.raises(InputError, match=r"bare\.npy states no spacing"):
        infer(trained, tmp_path / "bare.npy", tmp_path / "out")
    assert infer(trained, tmp_path / "bare.npy", tmp_path / "out", spacing=[1, 1, 3]).is_file()


def test_all_unreadable_files_are_listed_before_training(tmp_path):
    manifest = write_manifest(tmp_path, "volume")
    for row in range(0, CASES, 2):
        cut(tmp_path / f"{row}.nii.gz", 0.5)
    with pytest.raises(InputError, match=f"Found {CASES // 2} problem"):
        train("organ3d_afpe", tmp_path / "run", manifest=manifest)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("same_outputs", [True, False])
def test_fine_tuning_keeps_the_head_only_for_the_same_outputs(same_outputs, tmp_path):
    source = train("organ3d_afpe", tmp_path / "source", epochs=1, learn_scales=True)
    data = {} if same_outputs else {"manifest": write_manifest(tmp_path, "volume")}
    settings = {"finetune_from": str(source.root), "learning_rate": 1e-12, "seed": 1, "epochs": 1}
    tuned = train("organ3d_afpe", tmp_path / "tuned", **settings, **data)

    before, after, image = load_bundle(source.root), load_bundle(tuned.root), torch.randn(1, 1, 8, 8, 8)
    torch.testing.assert_close(after.forward_features(image)[0], before.forward_features(image)[0])
    if same_outputs:
        torch.testing.assert_close(after(image), before(image))
    else:
        assert after(image).shape == (1, 2)


def test_fine_tuning_matches_known_classes_by_name(tmp_path):
    source = train("organ3d_afpe", tmp_path / "source", epochs=1)
    write_manifest(tmp_path, "volume")
    manifest = tmp_path / "list.csv"
    manifest.write_bytes(manifest.read_bytes().replace(b"cyst", b"site-9").replace(b"$tumour", b"site-3"))
    settings = {"finetune_from": str(source.root), "learning_rate": 1e-12, "epochs": 1}
    tuned = train("organ3d_afpe", tmp_path / "tuned", manifest=str(manifest), **settings)
    image = torch.randn(1, 1, 8, 8, 8)
    assert tuned.task.outputs == ("site-3", "site-9")
    torch.testing.assert_close(load_bundle(tuned.root)(image), load_bundle(source.root)(image)[:, [2, 8]])


def test_scoring_learned_cases_is_noticed_also_after_fine_tuning(tmp_path, capfd):
    rows = write_scans(tmp_path, "volume")

    def manifest(name, splits):
        lines = [",".join([*row.values(), split]) for row, split in zip(rows, splits, strict=True)]
        (tmp_path / name).write_text("\n".join(["image,patient,label,split", *lines]))
        return str(tmp_path / name)

    first = manifest("first.csv", ["train"] * 8 + ["val"] * 8 + ["test"] * 8)
    second = manifest("second.csv", ["test"] * 12 + ["val"] * 4 + ["train"] * 8)
    parent = train("organ3d_afpe", tmp_path / "parent", manifest=first, epochs=1)
    assert evaluate(parent, tmp_path / "clean")["seen_in_training"] == 0
    assert evaluate(parent, tmp_path / "all", split="all")["seen_in_training"] == 8
    child = train(
        "organ3d_afpe", tmp_path / "child", manifest=second, finetune_from=str(parent.root), epochs=1
    )
    assert "DATA LEAK: 8 of the validation and test cases" in "".join(capfd.readouterr())
    assert evaluate(child, tmp_path / "leaky", report=True)["seen_in_training"] == 8
    assert "DATA LEAK: 8 of the 12 cases" in (tmp_path / "leaky" / "report.html").read_text()

    rows[8:12] = [{**row, "patient": "p0"} for row in rows[8:12]]
    follow_up = manifest("later.csv", ["val"] * 8 + ["test"] * 16)
    assert evaluate(parent, tmp_path / "later", manifest=follow_up)["seen_in_training"] == 4
