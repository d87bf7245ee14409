"""Ordinary image files that loaders misread."""

import io

import numpy as np
import pytest
from PIL import Image

from jaxwir import JaxwirError
from jaxwir.data import images

# Four flat quadrants, which survive JPEG and tell every orientation apart.
QUADRANTS = np.array([[[250, 10, 10], [10, 250, 10]], [[10, 10, 250], [240, 240, 10]]], np.uint8)
PICTURE = QUADRANTS.repeat(16, 0).repeat(16, 1)
RAMP = np.tile(np.arange(32, dtype=np.uint16) * 8, (32, 1))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def assert_quadrants(pixels):
    np.testing.assert_allclose(pixels[8::16, 8::16].astype(int), QUADRANTS, atol=6)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_loads_upright(orientation, format):
    flat, turned = PICTURE, PICTURE.swapaxes(0, 1)
    stored = [
        flat,
        flat[:, ::-1],
        flat[::-1, ::-1],
        flat[::-1],
        turned,
        turned[::-1],
        turned[::-1, ::-1],
        turned[:, ::-1],
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"lossless": True} if format == "WEBP" else {"quality": 95} if format == "HEIF" else {}
    assert_quadrants(
        images.decode(saved(Image.fromarray(stored[orientation - 1]), format, exif=exif.tobytes(), **options), 32)
    )


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "PNG")]
)
def test_colour_modes_become_the_same_rgb(mode, format):
    image = Image.fromarray(PICTURE)
    assert_quadrants(images.decode(saved(image.quantize(4) if mode == "P" else image.convert(mode), format), 32))


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (RAMP.astype(np.uint8), "PNG"),
        (RAMP * 257, "PNG"),
        (RAMP * 257, "TIFF"),
        (RAMP * 257, "PPM"),
        (np.float32(RAMP / 255), "TIFF"),
    ],
)
def test_grey_of_any_depth_keeps_its_gradient(values, format):
    np.testing.assert_array_equal(images.decode(saved(Image.fromarray(values), format), 32), np.dstack([RAMP] * 3))


def test_what_is_transparent_is_white_whatever_it_hides():
    for mode, colour, expected in (("RGBA", (9, 9, 9, 0), 255), ("LA", (0, 128), 127)):
        assert (images.decode(saved(Image.new(mode, (8, 8), colour), "PNG"), 8) == expected).all()
    assert (images.decode(saved(Image.new("P", (8, 8), 0), "PNG", transparency=0), 8) == 255).all()


def test_a_wide_picture_is_cropped_and_not_squeezed():
    wide = np.pad(PICTURE, ((0, 0), (16, 16), (0, 0))).repeat(8, 0).repeat(8, 1)
    assert_quadrants(images.decode(saved(Image.fromarray(wide), "JPEG", quality=95), 32))


def test_many_files_read_the_same_in_other_processes(tmp_path, monkeypatch):
    files = [tmp_path / f"{number}.png" for number in range(300)]
    for number, file in enumerate(files[:-1]):
        Image.new("RGB", (5, 7), (number // 256, number % 256, 0)).save(file)
    here = images.load_each(files, 4, "")
    monkeypatch.setattr(images, "MANY_FILES", 2)
    monkeypatch.setattr(images.loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(images, "in_parallel", None)
    np.testing.assert_equal(images.load_each(files, 4, ""), here)
    assert (here[257][0][0, 0].tolist(), here[-1]) == ([1, 1, 0], f"{files[-1]}: no such file")


def test_damaged_and_oversized_files_give_a_reason():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    cases = {b"": "not an image", saved(noise, "JPEG")[:1500]: "truncated", b"P5 20000 20000 255 ": "exceeds limit"}
    for content, reason in cases.items():
        with pytest.raises(JaxwirError, match=reason):
            images.decode(content, 8)
