import av
import numpy as np
import pytest
from scipy import ndimage

from afpe_monai.data.phantoms import write_echo_phantoms
from afpe_monai.data.sources.published import read_echonet
from afpe_monai.tables import read_table

COUNT = 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    write_echo_phantoms(folder, COUNT, seed=0)
    return folder


@pytest.fixture(scope="module")
def videos(folder):
    """Each video's row of FileList.csv, decoded frames and frame rate."""
    videos = []
    for row in read_table(folder / "FileList.csv").rows:
        with av.open(folder / "Videos" / f"{row['FileName']}.avi") as container:
            frames = np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])
            videos.append((row, frames, container.streams.video[0].average_rate))
    return videos


def area_length_volume(frame):
    """The clinical single-plane estimate, 8 A² / (3 π L), which is exact for an ellipsoid of revolution."""
    dark, _ = ndimage.label(frame < 75)
    cavity = np.argwhere(dark == dark[64, 56])
    length = 4 * np.sqrt(np.linalg.eigvalsh(np.cov(cavity.T))[-1])
    return 8 * len(cavity) ** 2 / (3 * np.pi * length)


def test_the_reader_takes_every_video(folder):
    assert [len(cases) for cases in read_echonet(folder).splits.values()] == [14, 3, 3]


def test_the_list_describes_the_files(videos):
    for row, frames, fps in videos:
        assert frames.shape == (int(row["NumberOfFrames"]), 112, 112)
        assert 30 <= fps == int(row["FPS"]) <= 70
        assert 1.5 <= len(frames) / fps <= 3
        assert 100 * (1 - float(row["ESV"]) / float(row["EDV"])) == pytest.approx(float(row["EF"]), abs=0.01)


def test_the_ef_can_be_measured_in_the_frames(videos):
    for row, frames, _ in videos:
        volumes = [area_length_volume(frame) for frame in frames]
        assert 100 * (1 - min(volumes) / max(volumes)) == pytest.approx(float(row["EF"]), abs=3)


def test_the_ef_varies_and_the_filled_size_does_not_tell_it(videos):
    ef, edv = np.array([(float(row["EF"]), float(row["EDV"])) for row, _, _ in videos]).T
    assert np.ptp(ef) > 45
    assert abs(np.corrcoef(ef, edv)[0, 1]) < 2 / np.sqrt(COUNT)


def test_intensities_are_near_those_of_echonet(videos):
    pixels = np.concatenate([frames[::10] for _, frames, _ in videos])
    assert (pixels.mean(), pixels.std()) == pytest.approx((33, 50), abs=4)


def test_the_seed_decides(tmp_path):
    contents = []
    for index, seed in enumerate((1, 1, 2)):
        write_echo_phantoms(tmp_path / str(index), 3, seed)
        contents.append([path.read_bytes() for path in sorted((tmp_path / str(index)).rglob("*.*"))])
    assert contents[0] == contents[1] != contents[2]
