"""Read an image as a viewer shows it."""

from __future__ import annotations

from io import BytesIO
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from vllm_hijack.core import settings
from vllm_hijack.core.errors import UnsupportedError

#: Where Pillow itself takes a file for a bomb.
MOST_PIXELS = 178_956_970
# Pillow reads the first by running Ghostscript, and the second by opening what it holds.
_NEVER = ("EPS", "IPTC")


def decode(raw: bytes) -> Image.Image:
    """The size is checked from the header, before any pixel is unpacked."""
    most = int(settings.number(settings.IMAGE_PIXELS, "pixels")) or MOST_PIXELS
    Image.init()
    try:
        image = Image.open(BytesIO(raw), formats=[own for own in Image.ID if own not in _NEVER])
        if image.width * image.height > most:
            raise Image.DecompressionBombError
        return upright(image)
    except Image.DecompressionBombError:
        raise UnsupportedError(
            f"An image has more than {min(most, MOST_PIXELS):,} pixels, which is the limit "
            f"({settings.IMAGE_PIXELS}). Resize it."
        ) from None
    except Exception as error:  # each of Pillow's readers has errors of its own
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = f"its {len(raw)} bytes are in no known format" if unknown else str(error)[:200]
        raise UnsupportedError(
            f"An image can't be read: {cause}. Send a whole PNG, JPEG, WebP or GIF file."
        ) from error


def upright(image: Image.Image) -> Image.Image:
    """In RGB, turned as its EXIF data says, and with white behind whatever is transparent."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it, and leave it nearly all white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("RGBA", "RGBa", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def all_upright(value: Any) -> Any:
    """One image or a list of them. Anything else stays as it is."""
    if isinstance(value, list):
        return list(map(all_upright, value))
    return upright(value) if isinstance(value, Image.Image) else value
