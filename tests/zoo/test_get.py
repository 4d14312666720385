import hashlib
import shutil
import stat
import zipfile
from pathlib import Path

import pytest

from afpe_monai.bundle.folder import shipped_bundles
from afpe_monai.zoo import archive
from tests.bundle_maker import make_bundle
from tests.zoo.commands import refusal, run, snapshot
from tests.zoo.loopback import serving

OLD, NEW = "mine_v1.0.0.zip", "mine_v2.0.0.zip"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    for seed in (1, 2):
        bundle = make_bundle("feret_mlp", folder / "mine", seed=seed)
        run("pack", bundle, "--output", folder / "site", "--version", f"{seed}.0.0")
    return folder / "site"


@pytest.fixture
def site(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "site")


@pytest.fixture
def url(site):
    with serving(site) as address:
        yield address


@pytest.fixture
def zoo(tmp_path):
    return tmp_path / "zoo"


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def holds(zoo, site, file):
    packed = snapshot(site / "huggingface" / Path(file).stem)
    del packed["README.md"]  # the hub's card, which the zip lacks
    return snapshot(zoo / "mine") == packed != {}


@pytest.mark.parametrize("name", shipped_bundles())
def test_a_shipped_name_copies_the_whole_bundle(name, zoo):
    run("get", name, zoo)
    assert snapshot(zoo / name) == snapshot(shipped_bundles()[name].root)


@pytest.mark.parametrize("scheme", ["http", "file", "path"])
@pytest.mark.parametrize("missing", [f"{OLD}.sha256", "model_info.json"])
def test_the_hash_comes_from_the_side_file_or_the_index(site, url, zoo, scheme, missing):
    source = {"http": f"{url}/{OLD}?download=1", "file": (site / OLD).as_uri(), "path": site / OLD}[scheme]
    (site / missing).unlink()
    run("get", source, zoo)
    assert holds(zoo, site, OLD)
    shutil.copyfile(site / NEW, site / OLD)
    assert "damaged, or was changed" in refusal("get", source, zoo, "--overwrite")
    assert holds(zoo, site, OLD)


def test_without_a_published_hash_one_must_be_given(site, url, zoo):
    (site / f"{OLD}.sha256").write_text("<html>Not found</html>")
    (site / "model_info.json").write_text("[]")
    assert "--sha256" in refusal("get", f"{url}/{OLD}", zoo)
    assert "damaged" in refusal("get", f"{url}/{OLD}", zoo, "--sha256", "0" * 64)
    assert "64 hexadecimal" in refusal("get", f"{url}/{OLD}", zoo, "--sha256", "abc")
    assert not zoo.exists()
    run("get", f"{url}/{OLD}", zoo, "--sha256", sha256(site / OLD).upper())
    assert holds(zoo, site, OLD)


def test_a_version_is_replaced_only_when_asked_and_never_with_the_users_files(site, zoo):
    run("get", site / OLD, zoo)
    run("get", site / OLD, zoo)
    assert "version 1.0.0" in refusal("get", site / NEW, zoo)
    own = zoo / "mine/configs/ward.json"
    own.write_text("{}")
    assert "configs/ward.json" in refusal("get", site / NEW, zoo, "--overwrite")
    own.unlink()
    assert holds(zoo, site, OLD)
    run("get", site / NEW, zoo, "--overwrite")
    assert holds(zoo, site, NEW)
    assert [path.name for path in zoo.iterdir()] == ["mine"]


def test_a_folder_that_is_no_bundle_is_kept(site, zoo):
    (zoo / "mine").mkdir(parents=True)
    (zoo / "mine/LICENSE").write_text("thesis")
    assert "not a downloaded bundle" in refusal("get", site / OLD, zoo, "--overwrite")
    assert snapshot(zoo) == {"mine/LICENSE": b"thesis"}


@pytest.mark.parametrize(("method", "victim"), [("write_bytes", "model.pt"), ("rename", "new")])
def test_a_failed_write_leaves_the_old_version(site, zoo, monkeypatch, method, victim):
    run("get", site / OLD, zoo)
    working = getattr(Path, method)

    def failing(path, argument):
        if path.name == victim:
            raise OSError(28, "No space left on device")
        return working(path, argument)

    monkeypatch.setattr(Path, method, failing)
    assert "No space left" in refusal("get", site / NEW, zoo, "--overwrite")
    assert holds(zoo, site, OLD)
    assert [path.name for path in zoo.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("mine/../../stray", stat.S_IFREG, "outside"),
        ("{tmp}/stray", stat.S_IFREG, "outside"),
        ("mine/{tmp}/stray", stat.S_IFREG, "outside"),
        ("mine/..\\..\\stray", stat.S_IFREG, "outside"),
        ("mine/link", stat.S_IFLNK, "outside"),
        ("other/file", stat.S_IFREG, "not one folder"),
        ("mine", stat.S_IFREG, "not one folder"),
    ],
)
def test_paths_that_leave_the_bundle_are_refused(site, zoo, tmp_path, name, kind, message):
    member = zipfile.ZipInfo(name.format(tmp=tmp_path))
    member.external_attr = kind << 16
    with zipfile.ZipFile(site / OLD, "a") as file:
        file.writestr(member, "..")
    before = snapshot(tmp_path)
    assert message in refusal("get", site / OLD, zoo, "--sha256", sha256(site / OLD))
    assert snapshot(tmp_path) == before


def test_size_is_limited_packed_and_unpacked(site, url, zoo, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 10**6)
    for name, compression in ((OLD, zipfile.ZIP_STORED), (NEW, zipfile.ZIP_DEFLATED)):
        with zipfile.ZipFile(site / name, "a", compression) as file:
            file.writestr("mine/zeros", bytes(10**6))
        assert "past the limit" in refusal("get", f"{url}/{name}", zoo, "--sha256", sha256(site / name))
    assert (site / NEW).stat().st_size < 10**6
    assert not zoo.exists()


def test_wrong_sources_are_named(site, url, zoo):
    assert "Did you mean 'feret_mlp'" in refusal("get", "feret", zoo)
    assert "does not exist" in refusal("get", f"{url}/none.zip", zoo)
    assert "not a file" in refusal("get", site, zoo)
    page = site / "model_info.json"
    assert "not a readable zip" in refusal("get", page, zoo, "--sha256", sha256(page))
