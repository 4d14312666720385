"""Two real MONAI Label servers on loopback: one of `afpe-monai label`, and one of `start_server`."""

import io
import json
import os
import socket
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import requests
import SimpleITK
from monailabel.client import MONAILabelClient
from PIL import Image
from starlette.datastructures import Headers

from afpe_monai.cli import main
from afpe_monai.errors import InputError
from afpe_monai.workflow.predictor import Predictor
from afpe_monai.zoo.label import access
from afpe_monai.zoo.label.app import App, BundleTask
from tests.apps.helpers import (
    COMMAND,
    REASON,
    drop_a_weight,
    edit_metadata,
    hounsfield,
    predicted,
)
from tests.bundle_maker import make_bundle, make_familiar, make_segmenter
from tests.data.readers import builders
from tests.hearts import real_beat
from tests.zoo.commands import snapshot

BUNDLES = {"chest": "chestx_afpe", "organ": "organ3d_afpe", "feret": "feret_mlp", "echo": "echonet_afpe"}
PATIENCE = 300
VIEWER, STRANGER = "http://localhost:3000", "https://stranger.example"
TOKEN = "0123456789abcdef"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def label_map(*labels):
    values = np.zeros((20, 18, 10), np.uint8)
    for index, label in enumerate(labels):
        values[2 + 8 * index : 8 + 9 * index, 3 : 12 + 4 * index, 2:8] = label
    return values


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    Image.fromarray(builders.picture()).save(folder / "chest.png")
    builders.write_dicom(folder / "chest.dcm", builders.picture(), photometric="MONOCHROME1")
    builders.write_nifti(folder / "ct.nii.gz", hounsfield(0))
    builders.write_nifti(folder / "coarse.nii.gz", hounsfield(0), spacing=(5, 8, 25))
    builders.write_nifti(folder / "mask.nii.gz", label_map(1))
    builders.write_nifti(folder / "two.nii.gz", label_map(3, 7))
    builders.write_video(folder / "echo.avi", builders.movie(40))
    builders.write_cine(folder / "echo.dcm", builders.movie(40))
    builders.write_nifti(folder / "pair.nii.gz", np.stack([hounsfield(0), hounsfield(1)], axis=-1))
    np.save(folder / "mask.npy", label_map(1))
    (folder / "empty.png").touch()
    builders.cut(builders.write_nifti(folder / "cut.nii.gz", hounsfield(0)), 0.5)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("label")
    bundles = {model: make_bundle(name, root / "my runs" / model) for model, name in BUNDLES.items()}
    bundles["phantom"] = edit_metadata(make_bundle("chestx_afpe", root / "phantom", seed=1), synthetic=True)
    bundles["pair"] = make_bundle("organ3d_afpe", root / "pair", num_channels=2)
    bundles["resnet"] = make_bundle("organ3d_afpe", root / "resnet", "baseline")
    bundles["backbone"] = make_bundle("organ3d_afpe", root / "backbone", "pretrained")
    scans = [builders.write_nifti(root / f"studies/ct{seed}.nii.gz", hounsfield(seed)) for seed in range(4)]
    bundles["wary"] = make_familiar(make_bundle("organ3d_afpe", root / "wary"), scans)
    bundles |= {"segment": make_segmenter(root / "segment"), "heart_echo_afpe": "heart_echo_afpe"}
    builders.write_video(root / "studies/loop.avi", builders.movie(30))
    command = [COMMAND, "label", *bundles.values(), "--studies", root / "studies", "--origins", f"{VIEWER}/"]
    with running(command, root) as server:
        server.bundles = bundles
        yield server


@pytest.fixture(scope="module")
def token_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("token")
    builders.write_nifti(root / "studies/mask.nii.gz", label_map(1))
    (root / "main.py").write_text("from afpe_monai.zoo.label.app import App\n")
    command = [sys.executable, "-m", "monailabel.main", "start_server", "--app", root, "--host", "127.0.0.1"]
    command += ["--uvicorn_app", "afpe_monai.zoo.label.app:server", "--conf", "bundles", "feret_mlp"]
    with running([*command, "--studies", root / "studies"], root, AFPE_MONAI_LABEL_TOKEN=TOKEN) as server:
        yield server


@contextmanager
def running(command, root, **variables):
    temp, log, port = root / "temp", root / "log.txt", free_port()
    temp.mkdir()
    variables |= {"TMPDIR": str(temp), "MONAI_LABEL_SESSION_PATH": str(root / "sessions")}
    command, url = [*command, "--port", str(port)], f"http://127.0.0.1:{port}"
    with log.open("w") as output, requests.Session() as client:
        client.trust_env = False  # No proxy.
        process = subprocess.Popen(
            command, env=os.environ | variables, cwd=root, stdout=output, stderr=output
        )
        try:
            deadline = time.monotonic() + PATIENCE
            while "Uvicorn running" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)

            def call(method, path, **options):
                return client.request(method, url + path, timeout=PATIENCE, **options)

            yield SimpleNamespace(call=call, url=url, root=root, studies=root / "studies", temp=temp, log=log)
        finally:
            process.kill()
            process.wait()


def infer(server, model, file=None, mask=None, params=None, **query):
    uploads = {key: (path.name, path.read_bytes()) for key, path in (("file", file), ("label", mask)) if path}
    form = {"params": params if isinstance(params, str) else json.dumps(params or {})}
    return server.call("POST", f"/infer/{model}", params=query, files=uploads, data=form)


def scores(response):
    assert response.status_code == 200, response.text
    return [pytest.approx(case["scores"], rel=1e-6) for case in response.json()["cases"]]


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["detail"]


def open_session(server, paths):
    uploads = [("files", (path.name, path.read_bytes())) for path in paths]
    return server.call("PUT", "/session/", files=uploads).json()["session_id"]


@pytest.mark.parametrize(
    ("model", "name", "output"),
    [
        ("chest", "chest.png", "Atelectasis"),
        ("chest", "chest.dcm", "Atelectasis"),
        ("organ", "ct.nii.gz", "kidney-left"),
        ("feret", "mask.nii.gz", "max"),
        ("echo", "echo.avi", "ef"),
        ("echo", "echo.dcm", "ef"),
    ],
)
def test_an_upload_gets_the_scores_of_predict(server, files, model, name, output):
    response = infer(server, model, files / name, output="json")
    [expected] = predicted(server.bundles[model], files / name)
    assert scores(response) == [expected]
    answer = response.json()
    assert output in expected
    assert answer["prediction"] == [
        {"idx": index, "label": label, "score": pytest.approx(score, rel=1e-6)}
        for index, (label, score) in enumerate(expected.items())
    ]
    assert (answer["bundle"], answer["synthetic"]) == (BUNDLES[model], False)
    assert "research only" in answer["notice"]


@pytest.mark.parametrize(
    ("model", "name"), [("chest", "chest_monochrome1_jpeg2000.dcm"), ("echo", "echo_cine_ybr.dcm")]
)
def test_real_dicom(server, real_data, model, name):
    file = real_data / "dicom" / name
    assert scores(infer(server, model, file)) == predicted(server.bundles[model], file)


def test_each_label_of_a_mask_is_a_case(server, files):
    response = infer(server, "feret", files / "two.nii.gz")
    assert scores(response) == predicted(server.bundles["feret"], files / "two.nii.gz")
    assert [case["mask_label"] for case in response.json()["cases"]] == [3, 7]
    assert "prediction" not in response.json()


def test_an_uploaded_label_cuts_out_the_organ(server, files):
    ct, mask = files / "ct.nii.gz", files / "two.nii.gz"
    expected = predicted(server.bundles["organ"], ct, "--mask", mask, "--labels", 7)
    assert scores(infer(server, "organ", ct, mask, {"labels": [7]})) == expected
    assert scores(infer(server, "organ", ct)) != expected


def test_spacing_holds_for_one_request(server, files):
    expected = predicted(server.bundles["feret"], files / "mask.npy", "--spacing", "[1,2,3]")
    assert scores(infer(server, "feret", files / "mask.npy", params={"spacing": [1, 2, 3]})) == expected
    assert "states no spacing" in refusal(infer(server, "feret", files / "mask.npy"))


def test_an_image_of_the_studies(server):
    expected = predicted(server.bundles["echo"], server.studies / "loop.avi")
    assert scores(infer(server, "echo", image="loop")) == expected
    assert (server.studies / "loop.avi").exists()


def test_a_series_comes_as_a_session(server, tmp_path):
    series = builders.write_series(tmp_path / "a", hounsfield(1))
    session = open_session(server, series.iterdir())
    assert scores(infer(server, "organ", session_id=session)) == predicted(server.bundles["organ"], series)

    other = builders.write_series(tmp_path / "b", hounsfield(2), names=[f"b{i}.dcm" for i in range(10)])
    session = open_session(server, [*series.iterdir(), *other.iterdir()])
    assert "several scans" in refusal(infer(server, "organ", session_id=session))


def test_refused_slices_are_not_kept_and_never_add_up_to_a_series(server, tmp_path):
    for file in sorted(builders.write_series(tmp_path, hounsfield(1)).iterdir())[:3]:
        assert "only one slice" in refusal(infer(server, "organ", file))
    assert not list(server.temp.rglob("*.dcm"))


def test_synthetic_weights_are_marked(server, files):
    response = infer(server, "phantom", files / "chest.png")
    assert scores(response) == predicted(server.bundles["phantom"], files / "chest.png")
    assert scores(response) != predicted(server.bundles["chest"], files / "chest.png")
    assert response.json()["synthetic"] is True
    assert "SYNTHETIC" in response.json()["warnings"][0]


def test_warnings_go_to_the_request_that_caused_them(server, files, tmp_path):
    uneven = {"ImagePositionPatient": lambda index: [0, 0, 2 * max(index, 2 * index - 5)]}
    session = open_session(server, builders.write_series(tmp_path, hounsfield(1), **uneven).iterdir())
    [warning] = infer(server, "organ", session_id=session).json()["warnings"]
    assert "so it is resampled" in warning
    assert infer(server, "organ", files / "ct.nii.gz").json()["warnings"] == []


def test_the_answer_says_whether_a_case_is_unfamiliar(server, files):
    usual, coarse = (infer(server, "wary", files / name).json() for name in ("ct.nii.gz", "coarse.nii.gz"))
    assert (usual["cases"][0]["unfamiliar"], usual["warnings"]) == (False, [])
    assert coarse["cases"][0]["unfamiliar"] is True
    assert coarse["warnings"][-1].startswith("upload.nii.gz is unfamiliar")
    assert infer(server, "organ", files / "ct.nii.gz").json()["cases"][0]["unfamiliar"] is None


@pytest.mark.parametrize(
    ("model", "name"), [("pair", "pair.nii.gz"), ("resnet", "ct.nii.gz"), ("backbone", "ct.nii.gz")]
)
def test_two_channels_and_other_networks_are_served(server, files, model, name):
    assert scores(infer(server, model, files / name)) == predicted(server.bundles[model], files / name)


def test_further_channels_come_from_the_studies(server, files):
    expected = predicted(server.bundles["pair"], files / "pair.nii.gz")
    assert scores(infer(server, "pair", image="ct0", params={"channels": ["ct1"]})) == expected
    assert "no image 'ct9'" in refusal(infer(server, "pair", image="ct0", params={"channels": ["ct9"]}))
    assert "is a list" in refusal(infer(server, "pair", image="ct0", params={"channels": "ct1"}))


def test_info_lists_the_models(server):
    models = server.call("GET", "/info/").json()["models"]
    assert list(models) == [
        *BUNDLES,
        "phantom",
        "pair",
        "resnet",
        "backbone",
        "wary",
        "segment",
        "heart_echo_afpe",
    ]
    assert models["organ"]["labels"][:3] == ["liver", "kidney-right", "kidney-left"]
    assert [name for name, model in models.items() if "SYNTHETIC" in model["description"]] == ["phantom"]


def test_the_server_listens_on_loopback(server):
    assert "http://127.0.0.1:" in server.log.read_text().split("Uvicorn running")[1].splitlines()[0]


@pytest.mark.parametrize(
    ("model", "name", "params", "cause"),
    [
        ("chest", "empty.png", None, "upload.png: the file is empty"),
        ("organ", "cut.nii.gz", None, "cut short"),
        ("echo", "chest.png", None, "a still picture, not a video"),
        ("chest", "echo.dcm", None, "is not a radiograph"),
        ("feret", "ct.nii.gz", None, "not a label map"),
        ("feret", "mask.nii.gz", {"labels": 5}, "no label 5"),
        ("feret", "mask.npy", {"spacing": "@device"}, "spacing must be"),
        ("chest", "chest.png", "{spacing: 1}", "params is not valid JSON"),
        ("chets", "chest.png", None, "Did you mean 'chest'?"),
    ],
)
def test_a_bad_request_gets_its_cause(server, files, model, name, params, cause):
    detail = refusal(infer(server, model, files / name, params=params))
    assert cause in detail
    assert len(detail) < 200
    assert str(server.temp) not in detail


@pytest.mark.parametrize("query", [{"image": "unknown"}, {"session_id": "expired"}])
def test_an_unknown_image_is_refused(server, query):
    assert "no such image or session" in refusal(infer(server, "chest", **query))


def test_the_command_refuses_to_start_in_one_message(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MONAI_LABEL_SESSION_PATH", str(tmp_path / "sessions"))
    monkeypatch.setattr("uvicorn.run", lambda *arguments, **options: pytest.fail("The server started."))
    good, twin = (make_bundle("feret_mlp", tmp_path / folder / "run") for folder in "ab")
    wrong = drop_a_weight(make_bundle("feret_mlp", tmp_path / "wrong"))
    for arguments, cause in [
        ([good, wrong], "it lacks head.weight"),
        ([good, twin], "Two bundles would be served as run"),
        ([good, "--studies", tmp_path / "missing"], "is not a folder"),
        ([good, "--port", "http"], "'--port'"),
        ([good, "--host", "0.0.0.0"], "it needs a token"),
        ([good, "--origins", "*"], "An origin is written like"),
        ([], "Name the bundles"),
    ]:
        with pytest.raises(SystemExit, match="1"):
            main(["label", *map(str, arguments)])
        assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd"])
def test_a_segmentation_returns_a_label_map_that_lies_on_the_upload(server, tmp_path, extension):
    model = server.call("GET", "/info/").json()["models"]["segment"]
    assert (model["type"], model["labels"], model["dimension"]) == (
        "segmentation",
        {"shell": 1, "core": 2},
        3,
    )
    turned = np.array([[0, 0, -4.0, 30], [1.5, 0, 0, -7], [0, 1.2, 0, 11], [0, 0, 0, 1]])
    scan = builders.write_nifti(tmp_path / "scan.nii.gz", hounsfield(0), affine=turned)
    response = infer(server, "segment", scan, params={"result_extension": extension}, output="image")
    assert response.status_code == 200, response.text
    (tmp_path / f"answer{extension}").write_bytes(response.content)
    [sizes] = predicted(server.bundles["segment"], scan, "--segmentations", tmp_path / "out")
    files = (tmp_path / f"answer{extension}", tmp_path / "out/scan.nii.gz", scan)
    answer, expected, upload = map(SimpleITK.ReadImage, files)
    numbers, values = map(SimpleITK.GetArrayFromImage, (answer, expected))
    assert set(np.unique(numbers)) == {0, 1, 2}
    np.testing.assert_array_equal(np.array([0, 1, 4])[numbers], values)
    for geometry in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(answer, geometry)() == pytest.approx(getattr(upload, geometry)(), abs=1e-5)
    assert scores(infer(server, "segment", scan, output="json")) == [sizes]


def test_a_video_without_an_ef_says_why(server, files):
    answer = infer(server, "heart_echo_afpe", files / "echo.avi", output="json").json()
    assert answer["cases"][0]["scores"] == {"ef": None}
    assert answer["note"].startswith("No EF")


def test_a_heart_gets_the_numbers_and_the_refusals_of_predict(real_data, tmp_path):
    beat, spacing = real_beat(real_data)
    cine = builders.write_mr_cine(tmp_path / "cine", beat, "file by slice", True, spacing, step_ms=300)
    half = builders.write_nifti(tmp_path / "half.nii", beat[0, ..., :5], spacing)
    task, request = BundleTask(Predictor("heart_mr_afpe")), {"label": None, "channels": []}
    (_, whole), (label_map, refused) = (task(request | {"image": image}) for image in (cine, half))
    assert whole["cases"][0]["scores"] == pytest.approx(predicted("heart_mr_afpe", cine)[0], rel=1e-6)
    assert set(refused["cases"][0]["scores"].values()) == {None}
    assert "base to apex" in refused["note"]
    assert Path(label_map).is_file()
    with pytest.raises(InputError, match="as one session"):
        task(request | {"image": cine / "series3/3.dcm"})


def test_a_case_without_a_number_gets_the_reason_alone(files, tmp_path, monkeypatch):
    monkeypatch.setenv("MONAI_LABEL_SESSION_PATH", str(tmp_path / "sessions"))
    monkeypatch.setattr("monailabel.config.settings.MONAI_LABEL_DATASTORE_AUTO_RELOAD", False)
    builders.write_nifti(tmp_path / "studies/ct.nii.gz", hounsfield(0) / 200)
    bundles = f"organ3d_afpe {make_segmenter(tmp_path / 'segment', intensity='hu')}"
    app = App(str(tmp_path), str(tmp_path / "studies"), {"bundles": bundles})
    answer = app.infer({"model": "organ3d_afpe", "image": "ct"})["params"]
    [case] = answer["cases"]
    assert set(case.pop("scores").values()) == {None}
    assert case == {"mask_label": None, "note": answer["note"], "unfamiliar": None}
    assert (answer["image"], REASON in answer["note"], "prediction" in answer) == ("ct", True, False)
    with pytest.raises(InputError, match=REASON):
        app.infer({"model": "segment", "image": "ct"})


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": STRANGER},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "stranger.example:8000", "Origin": "http://stranger.example:8000"},
        {"Host": "127.0.0.1.stranger.example"},
    ],
)
def test_foreign_pages_and_hosts_are_refused(server, headers):
    for method, path in [
        ("GET", "/datastore/?output=all"),
        ("GET", "/datastore/image?image=ct0"),
        ("POST", "/infer/organ?image=ct0"),
        ("OPTIONS", "/datastore/image"),
    ]:
        response = server.call(method, path, headers=headers)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers


def test_ohif_works_from_the_server_itself_and_from_a_named_origin(server):
    assert "<html" in server.call("GET", "/ohif/", headers={"Sec-Fetch-Site": "none"}).text
    params = json.dumps({"result_extension": ".nrrd", "result_dtype": "uint8", "restore_label_idx": False})
    for origin in (server.url, VIEWER):
        options = {"headers": {"Origin": origin}, "data": {"params": params}}
        response = server.call("POST", "/infer/segment?image=ct0&output=image", **options)
        assert response.content.startswith(b"NRRD")
        assert response.headers["access-control-allow-origin"] in (origin, "*")
    asking = {"Origin": VIEWER, "Access-Control-Request-Method": "PUT"}
    assert server.call("OPTIONS", "/datastore/label", headers=asking).status_code == 200


def test_slicers_client_uploads_segments_and_submits_and_no_label_is_lost(server, files, tmp_path):
    client = MONAILabelClient(server.url.replace("127.0.0.1", "localhost"), str(tmp_path), "slicer")
    assert not client.auth_enabled()
    assert not client.train_status(check_if_running=True)
    assert client.next_sample("random", {})["id"] in client.datastore()["objects"]
    for _ in range(2):
        assert client.upload_image(files / "ct.nii.gz", "My scan") == {"image": "My scan"}
    session = client.create_session(files / "ct.nii.gz")["session_id"]
    for source in (None, session):
        file, answer = client.infer("segment", "My scan", {"result_extension": ".nrrd"}, session_id=source)
        assert (answer["image"], answer["label_names"]) == (source or "My scan", {"shell": 1, "core": 2})
        assert SimpleITK.ReadImage(file).GetSize() == (20, 18, 10)
    client.remove_session(session)

    labels = [files / "mask.nii.gz", files / "two.nii.gz"]
    for label in labels:
        client.save_label("My scan", label, params={})
    [previous] = (server.studies / "labels/final/previous").iterdir()
    kept = [previous, tmp_path / client.download_label("My scan", "final")]
    assert [file.read_bytes() for file in kept] == [label.read_bytes() for label in labels]


def test_no_request_deletes_replaces_or_writes_elsewhere(server, files):
    def scans():
        found = snapshot(server.root).items()
        return {name: data for name, data in found if name.endswith(".gz") and not name.startswith("temp/")}

    before, upload = scans(), ("x.nii.gz", (files / "coarse.nii.gz").read_bytes())
    for method, path, status in [
        ("DELETE", "/datastore/image?id=ct0", 403),
        ("DELETE", "/datastore/?id=ct0", 403),
        ("DELETE", "/datastore/label?id=ct0&tag=final", 403),
        ("PUT", "/datastore/image?image=ct0", 400),
        ("PUT", "/datastore/?image=../outside", 400),
        ("PUT", f"/datastore/image?image={server.root}/outside", 400),
        ("PUT", "/datastore/label?image=ct0&tag=..", 400),
        ("PUT", f"/datastore/label?image=ct0&tag={server.studies}", 400),
        ("PUT", "/model/organ", 403),
        ("DELETE", "/model/organ", 403),
        ("POST", "/batch/infer/segment", 403),
        ("POST", "/infer/wsi/organ?image=ct0", 403),
        ("POST", "/train/", 403),
        ("POST", "/reload", 403),
        ("GET", "/logs/", 403),
        ("GET", "/model/organ", 403),
    ]:
        assert server.call(method, path, files={"file": upload, "label": upload}).status_code == status, path
    infer(server, "segment", image="ct0", params={"save_label": True, "label_tag": ".."})
    assert scans() == before
    index = {"file": ("x.json", b"{}")}
    assert "no files of the type" in refusal(server.call("PUT", "/datastore/?image=other", files=index))


def test_no_request_reads_outside_the_studies(server, tmp_path):
    outside = builders.write_nifti(server.root / "private/ct.nii.gz", hounsfield(0))
    (outside.parent / "meta.info").write_text(json.dumps({"name": "x", "image": str(outside)}))
    for request in [
        {"image": str(outside)},
        {"image": "private/ct.nii.gz"},
        {"image": "../private/ct"},
        {"session_id": str(outside.parent)},
        {"image": "ct0", "params": {"image": str(outside)}},
        {"image": "x", "params": {"session": {"name": "../private", "image": str(outside)}}},
    ]:
        assert "no such image or session" in refusal(infer(server, "organ", **request))
    assert "file to upload" in refusal(infer(server, "organ", image="ct0", params={"label": str(outside)}))
    assert "no image" in refusal(infer(server, "pair", image="ct0", params={"channels": [str(outside)]}))
    assert server.call("GET", "/datastore/image", params={"image": str(outside)}).status_code == 404
    header = tmp_path / "scan.nhdr"
    header.write_text(
        f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\ndata file: {outside}\n"
    )
    assert "outside its folder" in refusal(infer(server, "organ", header))


def test_a_session_is_private_and_may_be_a_zip_file_but_no_tar_file(server, tmp_path):
    series, zipped, tarred = builders.write_series(tmp_path / "a", hounsfield(1)), io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as zip_file, tarfile.open(fileobj=tarred, mode="w") as tar_file:
        for file in series.iterdir():
            zip_file.write(file, file.name)
            tar_file.add(file, file.name)
    zip_answer, tar_answer = (
        server.call("PUT", "/session/?uncompress=true", files={"files": (name, stream.getvalue())})
        for name, stream in (("a.zip", zipped), ("a.tar", tarred))
    )
    session = zip_answer.json()["session_id"]
    assert scores(infer(server, "organ", session_id=session)) == predicted(server.bundles["organ"], series)
    assert (server.root / "sessions" / session).stat().st_mode & 0o077 == 0
    assert "Only a .zip file" in refusal(tar_answer)


def test_with_a_token_every_request_needs_it(token_server, tmp_path):
    path, call = "/datastore/image?image=mask", token_server.call
    for options in ({}, {"auth": ("", "wrong")}, {"headers": {"Authorization": "Basic ä"}}):
        assert call("GET", path, **options).status_code == 401
    assert call("GET", f"/{TOKEN[:-1]}{path}").status_code == 401
    assert call("GET", path, auth=("anyone", TOKEN), headers={"Host": "gpu-server:8000"}).status_code == 200
    assert call("GET", f"/{TOKEN}{path}").content == (token_server.studies / "mask.nii.gz").read_bytes()
    assert call("GET", f"/{TOKEN}{path}", headers={"Origin": STRANGER}).status_code == 403
    assert call("DELETE", f"/{TOKEN}/datastore/image?id=mask").status_code == 403
    client = MONAILabelClient(f"{token_server.url}/{TOKEN}", str(tmp_path))
    assert not client.auth_enabled()
    assert list(client.info()["models"]) == ["feret_mlp"]
    assert TOKEN not in token_server.log.read_text()


@pytest.mark.parametrize(("peer", "is_refused"), [("192.0.2.7", True), ("::1", False), ("127.0.0.1", False)])
def test_another_computer_is_refused_without_a_token_whatever_host_it_names(peer, is_refused):
    headers = Headers({"host": "[::1]:8000"})
    assert bool(access.check_sender(headers, peer, [], logs_in=False)) == is_refused
    assert access.check_sender(headers, peer, [], logs_in=True) is None
