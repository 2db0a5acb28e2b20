"""Folders of photos as people have them."""

import os

import numpy as np
import pytest
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.models import small_resnet
from tvm_cudnn_int8._data.images import Preprocessor
from tvm_cudnn_int8._data.photo_files import find_photos, open_photo
from tvm_cudnn_int8._data.signature import Input
from tvm_cudnn_int8.quantize.samples import open_samples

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
    photos, skipped = find_photos([folder])
    assert ([path.parent.name for path in photos], len(skipped)) == (["er", "linked"], 5)
    with pytest.warns(UserWarning, match=r"(?s)Skipped 5 of 7 files.*cut\.jpg: .*empty\.png.*gone"):
        assert ci8.quantize(small_resnet(), folder) == ci8.quantize(small_resnet(), photos)


RAMP = np.arange(32 * 32).reshape(32, 32) // 4


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("unit.tif", np.float32(RAMP / 255)),
        ("bytes.tif", np.float32(RAMP)),
        ("resampled.tif", np.float32(RAMP * 0.9999)),
        ("int32.tif", np.int32(RAMP)),
        ("int32_of_16_bits.tif", np.int32(RAMP * 257)),
        ("little.tif", np.uint16(RAMP * 257)),
        ("big.tif", (RAMP * 257).astype(">u2")),
        ("deep.png", np.uint16(RAMP * 257)),
        ("deep.pgm", np.int32(RAMP * 257)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_pixels_give_the_8_bit_photo(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        for source in (tmp_path / name, image):
            np.testing.assert_array_equal(open_photo(source), np.dstack([RAMP] * 3))


@pytest.mark.parametrize(
    "pixels", [RAMP / 128 - 1, RAMP / 200, RAMP * 1e4, np.where(RAMP, RAMP, np.nan)]
)
def test_floats_with_no_clear_white_are_refused(tmp_path, pixels):
    Image.fromarray(np.float32(pixels)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif .* unclear which is white"):
        open_photo(tmp_path / "a.tif")


def test_bytes_in_a_16_bit_file_get_a_warning(tmp_path):
    Image.fromarray(np.uint16(RAMP)).save(tmp_path / "a.png")
    with pytest.warns(UserWarning, match=r"a\.png is nearly black: its brightest value is 255"):
        open_photo(tmp_path / "a.png")


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"I", "F"}))
def test_every_mode_of_pillow(mode):
    assert open_photo(Image.new(mode, (3, 2))).mode == "RGB"


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_every_way_to_give_a_photo_calibrates_alike(tmp_path, suffix):
    path, exif = tmp_path / f"turned{suffix}", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RED_OVER_BLUE)).save(path, exif=exif, lossless=True)
    inputs = [Input("x", ("n", 32, 32, 3), "float32")]
    with Image.open(path) as image:
        for source in (path, [path], tmp_path, [tmp_path], image, [image], [(image, 7)]):
            (sample,) = open_samples(source, inputs, mean=0, std=1 / 255).read()
            np.testing.assert_allclose(sample["x"], RED_OVER_BLUE, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0junk" * 4, b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
def test_damaged_exif_data_do_not_lose_the_photo(tmp_path, exif):
    Image.fromarray(RED_OVER_BLUE).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(open_photo(tmp_path / "a.png"), RED_OVER_BLUE)
