"""Folders of photos as people have them."""

import os

import numpy as np
import pytest
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.models import small_resnet
from tvm_cudnn_int8._images import Preprocessor, find_photos, open_photo
from tvm_cudnn_int8._signature import Input

RED_OVER_BLUE = np.repeat(np.uint8([[255, 0, 0], [0, 0, 255]]), 16 * 32, 0).reshape(32, 32, 3)


def preprocess(photo, shape=(1, 32, 32, 3), **settings):
    settings = {"mean": 0, "std": 1 / 255, **settings}
    return Preprocessor.for_inputs([Input("x", shape, "float32")], **settings)(photo)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("RGB", "a.JPEG"), ("CMYK", "a.jpg"), ("RGBA", "a.png"), ("P", "a.gif"), ("RGB", "a.webp")],
)
def test_colour_modes(tmp_path, mode, name):
    Image.fromarray(RED_OVER_BLUE).convert(mode).save(tmp_path / name)
    pixels = preprocess(open_photo(tmp_path / name))
    np.testing.assert_allclose(pixels[::31], RED_OVER_BLUE[::31], atol=6)


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 100), (np.uint16, 100 * 257)])
def test_grey(tmp_path, dtype, value):
    Image.fromarray(np.full((32, 32), value, dtype)).save(tmp_path / "a.png")
    np.testing.assert_allclose(preprocess(open_photo(tmp_path / "a.png")), 100, rtol=1e-6)


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RED_OVER_BLUE)).save(tmp_path / "a.jpg", exif=exif)
    pixels = preprocess(open_photo(tmp_path / "a.jpg"))
    np.testing.assert_allclose(pixels[::31], RED_OVER_BLUE[::31], atol=6)


def test_layout_and_channel_order():
    photo = Image.fromarray(RED_OVER_BLUE)
    planar = preprocess(photo, (1, 3, 32, 32), bgr=True, mean=(1, 0, 0), std=(1, 1, 0.5))
    assert planar[:, 0, 0].tolist() == [0, 0, 0] and planar[:, -1, 0].tolist() == [2, 0, -1]
    assert preprocess(photo, (1, 1, 32, 32)).shape == (1, 32, 32)


@pytest.mark.parametrize(
    ("resize", "columns"),
    [(None, (72, 128)), (32, (68, 132)), (64, (84, 116)), ("stretch", (0, 200))],
)
def test_resize_keeps_the_stated_part(resize, columns):
    ramp = Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (64, 1))).convert("RGB")
    edges = np.linspace(*columns, 33) - 0.5
    np.testing.assert_allclose(
        preprocess(ramp, resize=resize)[0, :, 0], (edges[1:] + edges[:-1]) / 2, atol=1
    )


def test_letterbox():
    pixels = preprocess(Image.new("RGB", (64, 32), "white"), resize="letterbox")
    assert np.rint(pixels[:, 0, 0]).tolist() == [114] * 8 + [255] * 16 + [114] * 8


def test_other_files_are_skipped_and_counted(tmp_path):
    folder, elsewhere = tmp_path / "photos", tmp_path / "elsewhere"
    for place in (folder / "deep" / "er", elsewhere):
        place.mkdir(parents=True)
        Image.fromarray(RED_OVER_BLUE).save(place / "a.JPEG")
    (folder / "linked").symlink_to(elsewhere)
    (folder / "loop").symlink_to(folder)
    (folder / "cut.jpg").write_bytes((elsewhere / "a.JPEG").read_bytes()[:-30])
    (folder / "empty.png").touch()
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (folder / "gone.jpg").symlink_to("nowhere")
    os.mkfifo(folder / "pipe")
    photos, skipped = find_photos(folder)
    assert ([path.parent.name for path in photos], skipped) == (["er", "linked"], 5)
    with pytest.warns(UserWarning, match="Skipped 5 of 7 files"):
        assert ci8.quantize(small_resnet(), folder) == ci8.quantize(small_resnet(), photos)
