"""A run knows its data, and no command loses weights or a user's table, or leaves stale results."""

import errno
import gzip
import hashlib
import io
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from afpe_monai import InputError, Predictor, load_bundle
from afpe_monai.analysis.predictions import read_predictions
from afpe_monai.cli import main
from afpe_monai.files import read_json
from afpe_monai.tables import read_table
from afpe_monai.tensor_files import save_tensors
from afpe_monai.workflow import Bundle
from tests.data.readers.builders import write_nifti
from tests.runs import assert_same_weights, evaluate, infer, train
from tests.workflow.test_faults import train_until_killed

NAME = "organ3d_afpe"
CLASSES = ("kidney", "liver", "spleen")


def write_cases(folder, count=30, seed=0, patients="P"):
    """Row i is the same scan whatever the count."""
    folder.mkdir(exist_ok=True)
    rows = ["image,label" + ",patient" * bool(patients)]
    for row in range(count):
        values = np.random.default_rng([seed, row]).integers(0, 255, (8, 8, 8), dtype=np.uint8)
        write_nifti(folder / f"{row}.nii.gz", values)
        rows.append(f"{row}.nii.gz,{CLASSES[row % 3]}" + f",{patients}{row}" * bool(patients))
    (folder / "list.csv").write_text("\n".join(rows))
    return folder / "list.csv"


def edit(manifest, old, new):
    assert old in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(old, new))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run and its data. They were made in the folder `work` beside this one, which the run remembers."""
    (work := tmp_path_factory.mktemp("shared") / "work").mkdir()
    train(NAME, work / "run", manifest=str(write_cases(work / "data")), epochs=1)
    return work.rename(work.with_name("original"))


@pytest.fixture
def manifest(original):
    shutil.rmtree(work := original.with_name("work"), ignore_errors=True)
    return shutil.copytree(original, work) / "data/list.csv"


@pytest.fixture
def trained(manifest):
    return Bundle(manifest.parents[1] / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda path: edit(path, "liver", "hepar"),
            "was multiclass of kidney, liver, spleen, and is now .*hepar",
        ),
        (lambda path: write_cases(path.parent, 36), r"6 case\(s\) added, such as 3\d.nii.gz"),
        (lambda path: write_cases(path.parent, 29), r"1 case\(s\) removed, such as 29.nii.gz"),
        (
            lambda path: edit(path, "\n4.nii.gz,liver", "\n4.nii.gz,spleen"),
            "with other labels, such as 4.nii.gz",
        ),
        (lambda path: edit(path, "P7\n", "P8\n"), "with another patient, such as 7.nii.gz"),
        (
            lambda path: write_nifti(
                path.with_name("5.nii.gz"),
                np.eye(8, dtype=np.uint8)[None] * np.full((8, 1, 1), 200, np.uint8),
            ),
            "with other contents, such as 5.nii.gz",
        ),
    ],
)
def test_resuming_on_changed_data_is_refused_with_the_change(trained, manifest, change, message):
    before = trained.weights.read_bytes()
    change(manifest)
    with pytest.raises(InputError, match=message):
        train(NAME, trained.root, manifest=str(manifest), resume=True)
    assert trained.weights.read_bytes() == before


def test_a_run_of_the_first_release_notices_added_rows(trained, manifest):
    trained.fingerprint_file.unlink()
    lines = trained.split_file.read_text().splitlines()
    trained.split_file.write_text("\n".join(",".join(line.split(",")[:3]) for line in lines))
    assert len(train(NAME, trained.root, manifest=str(manifest), resume=True).history()) == 2
    with pytest.raises(InputError, match=r"6 case\(s\) added"):
        train(NAME, trained.root, manifest=str(write_cases(manifest.parent, 36)), resume=True, epochs=3)


def test_data_that_only_moved_resumes_with_its_split(trained, manifest, tmp_path):
    tested = {row["id"] for row in read_table(trained.split_file).rows if row["split"] == "test"}
    (tmp_path / "new").mkdir()
    manifest.parent.rename(tmp_path / "new" / "scans")
    header, *rows = (tmp_path / "new/scans/list.csv").read_text().splitlines()
    (moved := tmp_path / "new" / "moved.csv").write_text(
        "\n".join([header, *(f"scans/{row}" for row in rows[::-1])])
    )
    assert len(train(NAME, trained.root, manifest=str(moved), resume=True).history()) == 2
    assert evaluate(trained, tmp_path / "out")["seen_in_training"] == 0
    assert set(read_predictions(tmp_path / "out/predictions.csv").ids) == {f"scans/{name}" for name in tested}


@pytest.mark.parametrize("split", ["test", "all"])
def test_new_patients_with_the_old_file_names_are_all_new(trained, split, tmp_path):
    record = evaluate(
        trained, tmp_path / "out", manifest=str(write_cases(tmp_path / "other", 36, 1, "Q")), split=split
    )
    assert (record["cases"], record["seen_in_training"]) == (36, 0)


def test_training_files_are_known_when_saved_again_under_other_names(tmp_path):
    manifest = write_cases(tmp_path / "data", patients="")
    trained = train(NAME, tmp_path / "run", manifest=str(manifest), epochs=1)
    for file in manifest.parent.glob("*.gz"):
        file.with_name(file.name.replace(".nii.gz", "_copy.nii")).write_bytes(
            gzip.decompress(file.read_bytes())
        )
    edit(manifest, ".nii.gz", "_copy.nii")
    learned = sum(row["split"] == "train" for row in read_table(trained.split_file).rows)
    assert evaluate(trained, tmp_path / "out")["seen_in_training"] == learned


def test_files_that_were_edited_in_place_keep_their_split(trained, manifest, tmp_path, capfd):
    before = evaluate(trained, tmp_path / "before")["cases"]
    write_cases(manifest.parent, seed=1)
    assert evaluate(trained, tmp_path / "after")["cases"] == before < 30
    assert "The files of 30 cases have changed" in "".join(capfd.readouterr())


def test_moving_a_case_to_test_is_refused_on_resume(manifest, tmp_path):
    header, *rows = manifest.read_text().splitlines()

    def write(tested):
        lines = [f"{row},{'test' if index < tested else 'train'}" for index, row in enumerate(rows)]
        manifest.write_text("\n".join([f"{header},split", *lines]))
        return str(manifest)

    train(NAME, tmp_path / "run", manifest=write(6), epochs=1)
    with pytest.raises(InputError, match=r"2 case\(s\) with another split"):
        train(NAME, tmp_path / "run", manifest=write(8), resume=True)


def test_a_cancelled_overwrite_does_not_turn_resume_into_one(trained, manifest):
    other = {"manifest": str(manifest), "seed": 1}
    assert train_until_killed(
        NAME, trained.root, lambda file: file.name == "history.json", overwrite=True, **other
    )
    with pytest.raises(InputError, match="Cannot resume: seed"):
        train(NAME, trained.root, resume=True, **other)
    assert len(train(NAME, trained.root, resume=True, manifest=str(manifest)).history()) == 2
    assert not trained.successor.root.exists()


def test_another_models_results_are_left_alone(trained, manifest, tmp_path):
    for folder in (tmp_path / "results", tmp_path / "results" / "other"):
        evaluate(trained, folder)
    train(NAME, tmp_path / "results", manifest=str(manifest), epochs=1)
    assert (tmp_path / "results" / "metrics.json").is_file()
    train(NAME, tmp_path / "results", manifest=str(manifest), epochs=1, overwrite=True)
    assert (tmp_path / "results" / "other" / "metrics.json").is_file()


def test_a_run_records_its_table_and_prints_its_classes(manifest, tmp_path, capfd):
    trained = train(NAME, tmp_path / "run", manifest=str(manifest), epochs=1)
    recorded = {"list.csv": hashlib.sha256(manifest.read_bytes()).hexdigest()}
    assert trained.metadata["afpe_monai"]["label_tables"] == recorded
    lines = [line.split() for line in "".join(capfd.readouterr()).splitlines()]
    assert ["Task:", "multiclass."] in lines
    splits = [row["split"] for row in read_table(trained.split_file).rows if int(row["id"][:-7]) % 3 == 1]
    assert ["liver", *(str(splits.count(name)) for name in ("train", "val", "test"))] in lines
    assert evaluate(trained, tmp_path / "out")["label_tables"] == recorded


def test_a_finding_without_a_training_case_is_named_and_not_scored(manifest, tmp_path, capfd):
    splits = ["train"] * 14 + ["val"] * 8 + ["test"] * 8
    rows = [
        f"{i}.nii.gz,{i % 2},{i // 2 % 2},{int(i > 13 and i % 3 == 0)},{split}"
        for i, split in enumerate(splits)
    ]
    manifest.write_text("\n".join(["image,a,b,rare,split", *rows]))
    trained = train(NAME, tmp_path / "run", manifest=str(manifest), epochs=1)
    assert "Not learned, since the training labels were all alike or unknown: rare." in "".join(
        capfd.readouterr()
    )

    record, file = evaluate(trained, tmp_path / "out"), tmp_path / "out" / "predictions.csv"
    scored = read_predictions(file)
    expected = pytest.approx(roc_auc_score(scored.true[:, :2], scored.predicted[:, :2]))
    assert (record["left_out"], record["metrics"]["auroc_rare"]["value"]) == (["rare"], None)
    assert record["metrics"]["auroc"]["value"] == expected
    main(["compare", str(file), "--metric", "auroc", "--output", str(tmp_path / "compared")])
    assert read_json(tmp_path / "compared/comparison.json")["runs"]["predictions"]["value"] == expected
    capfd.readouterr()
    infer(trained, manifest.with_name("0.nii.gz"), tmp_path / "new")
    assert "unknown: rare." in "".join(capfd.readouterr())


@pytest.mark.slow
def test_old_weights_stay_until_new_ones_exist(tmp_path):
    name, first = "feret_mlp", train("feret_mlp", tmp_path / "first", epochs=1)
    settings = {"epochs": 2, "val_interval": 2, "seed": 1}
    whole = train(name, tmp_path / "whole", finetune_from=str(first.root), **settings)
    for fatal in itertools.count(0, 3):
        run, writes = Bundle(shutil.copytree(first.root, tmp_path / str(fatal))), itertools.count()
        own = {"finetune_from": str(run.root), **settings}
        if not train_until_killed(name, run.root, lambda _: next(writes) == fatal, overwrite=True, **own):  # noqa: B023
            break
        if run.successor.weights.is_file():
            is_start = torch.equal(
                *(torch.load(each.weights)["head.bias"] for each in (run.successor, first))
            )
            assert_same_weights(run.successor, first if is_start else whole)
        elif run.successor.root.is_dir():
            assert_same_weights(run, first)
            assert not load_bundle(run.root).training
        if run.in_progress().checkpoint.is_file() and run.in_progress().history() != first.history():
            assert_same_weights(train(name, run.root, resume=True, **own), whole)
    assert fatal > 20
    assert_same_weights(run, whole)
    assert not run.successor.root.exists()


def test_resume_never_replaces_weights_that_no_checkpoint_belongs_to(trained, manifest):
    trained.checkpoint.unlink()
    trained.history_file.unlink()
    with pytest.raises(InputError, match=r"no checkpoint\.pt"):
        train(NAME, trained.root, manifest=str(manifest), resume=True)


def test_overwriting_removes_old_results_and_nothing_of_the_users(trained, manifest):
    for folder in (trained.root, trained.root / "evaluation", trained.root / "external"):
        evaluate(trained, folder, report=True)
    own = [trained.root / name for name in ("notes.txt", "external/readers.csv", "models/backup.pt")]
    for path in [*own, trained.root / "models/model.ts"]:
        path.write_text("kept")
    train(NAME, trained.root, manifest=str(manifest), overwrite=True, epochs=1)
    names = {path.name for path in trained.root.rglob("*")}
    assert not names & {"evaluation", "tables", "metrics.json", "report.html", "predictions.csv", "model.ts"}
    assert all(path.read_text() == "kept" for path in own)


@pytest.mark.parametrize("header", ["image,label,pred_old,reader", "id,pred_liver,reader", "id,min_mm,note"])
def test_no_command_replaces_a_users_table(header, manifest, tmp_path, capsys):
    table, scan = tmp_path / "predictions.csv", str(manifest.with_name("0.nii.gz"))
    table.write_text(content := f"{header}\n{','.join('1' for _ in header.split(','))}\n")
    for command in (["predict", NAME], ["feret"]):
        with pytest.raises(SystemExit):
            main([*command, scan, "--output", str(table)])
        assert "holds something else" in capsys.readouterr().err
    with pytest.raises(InputError, match="holds more than predictions"):
        infer(Bundle.find(NAME), scan, tmp_path, overwrite=True)
    assert table.read_text() == content


def test_a_disk_that_fills_within_a_tensor_gets_the_short_message(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 2000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data)

    monkeypatch.setattr(Path, "open", lambda *_: Full())
    with pytest.raises(InputError, match=r"Cannot write .*model.pt: No space left on device"):
        save_tensors({"weight": torch.zeros(10_000)}, tmp_path / "model.pt")


def test_the_other_input_is_predicted_when_memory_runs_out_on_one(
    trained, manifest, tmp_path, monkeypatch, capsys
):
    def greedy(self, batch, step=Predictor.step):
        return torch.empty(2**60) if batch["id"][0].endswith("0.nii.gz") else step(self, batch)

    monkeypatch.setattr(Predictor, "step", greedy)
    scans = [str(manifest.with_name(f"{row}.nii.gz")) for row in (0, 1)]
    with pytest.raises(SystemExit):
        main(["predict", str(trained.root), *scans, "--output", str(tmp_path / "out.csv")])
    assert "0.nii.gz: there is not enough memory" in capsys.readouterr().err
    assert read_predictions(tmp_path / "out.csv").ids == scans[1:]


@pytest.mark.parametrize("labels", [[7], [1, 2]])
def test_predicted_diameters_join_with_measured_ones(labels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mask = np.zeros((40, 20, 20), np.uint8)
    for place, label in enumerate(labels):
        mask[20 * place + 2 : 20 * place + 16, 3:15, 4:14] = label
    write_nifti(tmp_path / "mask.nii.gz", mask)
    main(["predict", "feret_mlp", "mask.nii.gz"])
    main(["feret", "mask.nii.gz"])
    predicted = [(row["image"], row["mask_label"]) for row in read_table(tmp_path / "predictions.csv").rows]
    measured = [(row["id"], row["label"]) for row in read_table(tmp_path / "diameters.csv").rows]
    assert predicted == measured == [("mask.nii.gz", str(label)) for label in labels]
