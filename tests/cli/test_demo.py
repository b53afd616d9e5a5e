import re

import numpy as np
import pytest
from support.peers import require

from subpixel.cli import main

Image = require("PIL.Image")
data = require("skimage.data")
images = require("subpixel.demo.images")
registration = require("subpixel.demo.registration")
training = require("subpixel.demo.training")


def saved(path, pixels, mode=None):
    Image.fromarray(pixels).convert(mode).save(path)
    return path


def test_it_learns_a_known_shift():
    photo = data.astronaut()[::4, ::4] / np.float32(255)
    trainer = training.Trainer(
        images.Pair(target=photo[10:71, 30:105].copy(), source=photo[7:68, 35:110].copy())
    )
    losses = trainer.fit(80)
    flow = trainer.alignment().flow
    assert losses[-1] < losses[0] / 2
    assert np.median(flow, axis=(1, 2)) == pytest.approx([3, -5], abs=0.3)


def test_a_step_is_the_same_with_torchvision():
    peer = require("torchvision").ops.deform_conv2d
    photo = data.astronaut()[::8, ::8] / np.float32(255)
    ours, theirs = (
        training.Trainer(images.Pair(photo[:45, :50].copy(), photo[2:47, 3:53].copy())) for _ in "ab"
    )
    assert [ours.step() for _ in range(3)] == pytest.approx([theirs.step(peer) for _ in range(3)], rel=5e-3)


def test_registration_finds_a_known_turn_and_a_known_bulge():
    """SciPy makes the fixed image, by reading the moving one along a known flow."""
    moving, index = data.astronaut()[:384:4, ::4] / np.float32(255), np.indices((96, 128))
    y, x = index - np.array([48, 64])[:, None, None]
    turn = np.stack([0.06 * x + 2, -0.06 * y - 4])
    bulge = np.array([2, 3])[:, None, None] * np.exp(-(y**2 + x**2) / 400)
    read = require("scipy.ndimage").map_coordinates
    fixed = np.stack(
        [read(moving[..., c], index + turn + bulge, order=1, mode="nearest") for c in range(3)], 2
    )
    affine, final = registration.register(images.Pair(fixed, moving))
    assert np.median(np.hypot(*(affine.flow - turn))) < 0.5
    assert np.hypot(*(final.flow - turn - bulge))[33:63, 49:79].mean() < 0.5


@pytest.mark.parametrize("job", ["network", "registration"])
def test_a_job_by_name_runs_alone(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(images, "MAX_PIXELS", 1600)
    assert main(["demo", "--job", job, "--steps", "1"]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["demo.png"]
    printed = capsys.readouterr().out
    assert ("Aligning" in printed, "Registering" in printed) == (job == "network", job == "registration")


def test_a_second_picture_that_cannot_be_written_is_refused_first(tmp_path, capsys):
    (tmp_path / "out-registration.png").mkdir()
    assert main(["demo", "--output", str(tmp_path / "out.png")]) == 2
    assert "is a folder" in capsys.readouterr().err


def test_the_stereo_pair_from_start_to_end(tmp_path, capsys, monkeypatch, kernel_calls):
    monkeypatch.setattr(images, "MAX_PIXELS", 6000)
    assert main(["demo", "--steps", "80", "--output", str(tmp_path / "demo.png")]) == 0
    printed = capsys.readouterr()
    before, after = map(
        float, re.search(r"true match: ([\d.]+) pixels before, ([\d.]+)", printed.out).groups()
    )
    assert after < before / 4
    assert re.search(r"\d+ ms with subpixel, \d+ ms with torchvision", printed.out)
    assert "80/80" in printed.err
    assert np.asarray(Image.open(tmp_path / "demo.png")).std() > 20
    assert kernel_calls["cpu.deform_conv2d.backward"] >= 80

    scores = re.search(
        r"match: ([\d.]+) pixels before, ([\d.]+) with a matrix, ([\d.]+) with a flow", printed.out
    )
    before, affine, final = map(float, scores.groups())
    assert final < affine / 2 < before / 4
    assert np.asarray(Image.open(tmp_path / "demo-registration.png")).std() > 20
    assert kernel_calls["cpu.warp.backward"] >= registration.STEPS


def test_two_images_of_different_sizes_and_modes(tmp_path, capsys):
    first = saved(tmp_path / "a.gif", data.coffee()[:33, :47], "P")
    second = saved(tmp_path / "b.jpg", data.coffee()[:70, :90], "L")
    assert main(["demo", str(first), str(second), "--steps", "1", "--output", str(tmp_path / "out.jpg")]) == 0
    assert "47×33" in capsys.readouterr().out
    assert Image.open(tmp_path / "out.jpg").format == "JPEG"


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "CMYK", "L", "LA", "P", "1", "I", "I;16", "F"])
def test_every_colour_mode_is_read_from_0_to_1(mode, tmp_path):
    board = np.indices((40, 50)).sum(0) % 2
    white = {"I": np.int32(1 << 20), "I;16": np.uint16(65535), "F": np.float32(0.5)}.get(mode, np.uint8(255))
    path = saved(tmp_path / "board.tif", board.astype(white.dtype) * white, mode)
    target = images.open_pair(path, path).target
    assert target.dtype == np.float32
    np.testing.assert_allclose(target, np.stack([board] * 3, axis=2), atol=1e-6)


def test_a_large_photograph_is_reduced_and_turned_upright(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(data.coffee()).save(path := tmp_path / "phone.jpg", exif=turned)
    height, width, _ = images.open_pair(path, path).source.shape
    assert height / width == pytest.approx(600 / 400, rel=0.01)
    assert height * width == pytest.approx(images.MAX_PIXELS, rel=0.01)


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["good.png"], "two images or none"),
        (["good.png", "absent.png"], "cannot read absent.png: No such file"),
        (["text.png", "good.png"], "cannot read text.png"),
        (["good.png", "cut.png"], "cannot read cut.png"),
        ([".", "good.png"], "cannot read ."),
        (["good.png", "tiny.png"], "tiny.png has 5×4 pixels"),
        (["strip.png", "good.png"], "strip.png is too narrow"),
    ],
)
def test_bad_images_get_one_line(names, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    good = saved(tmp_path / "good.png", data.coffee()[:64, :64])
    (tmp_path / "cut.png").write_bytes(good.read_bytes()[:900])
    (tmp_path / "text.png").write_text("not a picture")
    saved(tmp_path / "tiny.png", np.zeros((4, 5), np.uint8))
    saved(tmp_path / "strip.png", np.zeros((32, 9000), np.uint8))
    assert main(["demo", *names]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert not (tmp_path / "demo.png").exists()


@pytest.mark.parametrize(
    "words", [["--steps", "0"], ["--steps", "1.5"], ["--output", "a/b.png"], ["--output", "demo.txt"]]
)
def test_bad_options_are_refused_before_training(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *words])
    assert f"argument {words[0]}" in capsys.readouterr().err
