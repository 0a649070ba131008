"""One picture, stored in many ways, must give the same pixels."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, features

from libai.data.datasets import ImageFolderDataset
from libai.data.image_files import read_image
from libai.errors import DataError

RGB = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
GREY = RGB[..., 0]
DEEP = GREY.astype(np.uint16) * 257
# What a camera stores for each EXIF orientation, given the upright picture.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def read(path, mode="RGB"):
    return np.asarray(read_image(str(path), mode))


def test_every_lossless_format_joins_a_data_set_with_the_same_pixels(tmp_path):
    (folder := tmp_path / "a").mkdir()
    suffixes = [
        "png",
        "apng",
        "bmp",
        "dib",
        "gif",
        "ppm",
        "pnm",
        "tif",
        "webp",
        "jp2",
        "j2k",
        "tga",
        "pcx",
        "qoi",
        "sgi",
        "dds",
        "im",
    ]
    for suffix in suffixes:
        Image.fromarray(RGB).save(folder / f"x.{suffix}", lossless=True)
    dataset = ImageFolderDataset(tmp_path)
    assert len(dataset) == len(suffixes)
    for index, path in enumerate(dataset.paths):
        assert np.allclose(dataset[index].images.tensor.numpy(), RGB.transpose(2, 0, 1) / 255), path


DEPTHS = {
    **{f"16.{suffix}": DEEP for suffix in ("png", "tif", "pgm", "jp2")},
    "big-endian.tif": DEEP.astype(">u2"),
    "float.tif": GREY / np.float32(255),
    "float.pfm": GREY / np.float32(255),
}


@pytest.mark.parametrize("name", DEPTHS)
def test_deep_grey(tmp_path, name):
    Image.fromarray(DEPTHS[name]).save(tmp_path / name)
    assert np.array_equal(read(tmp_path / name, "L"), GREY)
    assert np.array_equal(read(tmp_path / name), np.dstack([GREY] * 3))


def grey_tiff(data, bits, photometric):
    tags = {256: 10, 257: 6, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 6, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def test_depths_that_pillow_reads_but_does_not_write(tmp_path):
    twelve = DEEP >> 4
    packed = int("".join(f"{value:012b}" for value in twelve.flat), 2).to_bytes(90, "big")
    files = [
        grey_tiff(packed, 12, 1),
        grey_tiff((65535 - DEEP).tobytes(), 16, 0),  # zero is white
        grey_tiff((255 - GREY).tobytes(), 8, 0),
        b"P5 10 6 4095\n" + twelve.astype(">u2").tobytes(),
        b"P6 10 6 65535\n" + np.dstack([DEEP] * 3).astype(">u2").tobytes(),
    ]
    for number, content in enumerate(files):
        (tmp_path / "x").write_bytes(content)
        assert np.array_equal(read(tmp_path / "x", "L"), GREY), number


@pytest.mark.parametrize("values", [GREY, DEEP])
def test_a_transparent_grey_level_becomes_white(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "x.png", transparency=int(values[0, 0]))
    assert np.array_equal(read(tmp_path / "x.png", "L"), np.where(GREY[0, 0] == GREY, 255, GREY))


@pytest.mark.parametrize("orientation", STORED)
def test_orientations(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    ways = [("png", {}), ("tif", {}), ("tif", dict(compression="tiff_lzw")), ("webp", dict(lossless=True))]
    for suffix, options in ways:
        for values in [RGB, GREY, np.dstack([RGB, 0 * GREY + 255])] + [DEEP] * (suffix != "webp"):
            Image.fromarray(STORED[orientation](values)).save(tmp_path / f"x.{suffix}", exif=exif, **options)
            expected = RGB if values.ndim == 3 else np.dstack([GREY] * 3)
            assert np.array_equal(read(tmp_path / f"x.{suffix}"), expected), (suffix, options, values.shape)
    for suffix in ["jpg", "avif"][: 1 + features.check("avif")]:
        Image.fromarray(STORED[orientation](GREY)).save(
            tmp_path / f"x.{suffix}", exif=exif.tobytes(), quality=100
        )
        assert np.abs(read(tmp_path / f"x.{suffix}", "L").astype(int) - GREY).max() <= 2, suffix


@pytest.mark.parametrize("space", ["CMYK", "YCbCr", "LAB"])
def test_grey_is_the_same_from_any_colour_space(tmp_path, space):
    Image.fromarray(RGB).convert(space).save(tmp_path / "x.tif", compression="tiff_lzw")
    colour = read(tmp_path / "x.tif")
    assert np.abs(colour.astype(int) - RGB).mean() < 2
    assert np.array_equal(read(tmp_path / "x.tif", "L"), Image.fromarray(colour).convert("L"))


def test_pixels_without_a_range_and_files_for_outside_programs_are_refused(tmp_path):
    for values in GREY.astype(np.int32), GREY.astype(np.float32):
        Image.fromarray(values).save(tmp_path / "x.tif")
        with pytest.raises(DataError, match="x.tif: .*no fixed range"):
            read(tmp_path / "x.tif")
    Image.fromarray(RGB).save(content := io.BytesIO(), "EPS")
    (tmp_path / "x.png").write_bytes(content.getvalue())
    with pytest.raises(DataError, match="x.png: it is in no format"):
        read(tmp_path / "x.png")
