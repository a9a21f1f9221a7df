"""Photos as people have them."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from outrider.workers.multimodal.image_file import read_photo
from tests.images.pictures import file_of, noise

RED, WHITE = (200, 30, 30), (255, 255, 255)


def plain(mode, colour):
    return Image.new(mode, (16, 16), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (file_of(plain("RGB", RED), "WEBP", quality=95), RED),
        (file_of(plain("RGB", RED), "BMP"), RED),
        (file_of(plain("RGB", RED).convert("CMYK"), "JPEG"), RED),
        (file_of(plain("RGB", RED), "GIF", save_all=True, append_images=[plain("RGB", WHITE)]), RED),
        (file_of(plain("L", 90), "JPEG"), (90, 90, 90)),
        (file_of(plain("I;16", 90 * 257)), (90, 90, 90)),
        (file_of(plain("1", 1)), WHITE),
        (file_of(plain("RGBA", (0, 0, 0, 0))), WHITE),
        (file_of(plain("RGBA", (0, 0, 0, 128)), "WEBP", lossless=True), (127, 127, 127)),
        (file_of(plain("LA", (0, 0))), WHITE),
        (file_of(plain("P", 0), transparency=0), WHITE),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_colours(data, colour):
    photo = read_photo(data)
    assert photo.mode == "RGB" and photo.getpixel((8, 8)) == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_photo_that_was_taken_sideways_stands_upright(kind):
    stored, exif = Image.new("RGB", (64, 32), WHITE), Image.Exif()
    stored.paste(RED, (0, 0, 32, 32))
    exif[0x0112] = 6  # its left edge is the top
    upright = np.array(read_photo(file_of(stored, kind, exif=exif)), int)
    assert upright.shape == (64, 32, 3) and upright[8, 24] == pytest.approx(RED, abs=8)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_read_as_pillow_reads_it(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = file_of(noise(8, 4), kind, exif=exif)
    assert np.array_equal(read_photo(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("junk", [b"not a header", b"II*\0", b"II+\0\x08\0\0\0"])
def test_sound_pixels_under_a_junk_exif_header_are_used(kind, junk):
    photo = read_photo(file_of(noise(8, 4), kind, exif=b"Exif\0\0" + junk))
    assert np.array_equal(photo, Image.open(io.BytesIO(file_of(noise(8, 4), kind))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_junk_in_another_tag_does_not_hide_the_orientation(kind):
    sideways = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"ab")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + sideways + resolution_as_text + bytes(4)
    assert read_photo(file_of(noise(8, 4), kind, exif=exif)).size == (4, 8)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is not an image"),
        (b"<svg/>", "is not an image"),
        (file_of(noise(64, 64), "JPEG")[:-900], "is broken"),
        (file_of(noise(64, 64))[:-900], "is broken"),
        (file_of(Image.new("1", (9000, 9000))), "has more than 67108864 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(data, problem):
    with pytest.raises(ValueError, match=problem):
        read_photo(data)
