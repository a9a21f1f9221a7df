"""Reads an image file as a person would see it: upright, in RGB, and on white."""

import io

from PIL import ExifTags, Image

MAX_PIXELS = 64 << 20
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TURNS_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_photo(data: bytes) -> Image.Image:
    """Of an animation, the first frame. Raises a ValueError that says what is wrong."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as stored:
            if stored.width * stored.height > MAX_PIXELS:  # known from the header alone
                raise Image.DecompressionBombError
            stored.load()  # here, so that broken pixels are not taken for a broken EXIF header
            return _on_white(_upright(stored))
    except Image.UnidentifiedImageError:
        raise ValueError(f"is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"has more than {MAX_PIXELS} pixels") from None
    except Exception as error:  # each decoder has kinds of its own
        raise ValueError(f"is broken: {error}") from None


def _upright(image: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`, which also writes the header anew, and so fails on junk in any other tag."""
    try:
        turn = _TURNS_BY_ORIENTATION[image.getexif()[ExifTags.Base.Orientation]]
    except Exception:  # nothing to turn, or a header that cannot be read: a viewer shows the pixels as they are
        return image
    return image.transpose(turn)


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        image = image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
