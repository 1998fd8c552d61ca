"""Decodes an image file into the picture that a viewer would show. The ingress and rank 0 must see the same one."""

import contextlib
import io
import math
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow reads many more, some by running other programs.
ORIENTATION = 0x0112  # An EXIF tag. Below is what undoes each of its values.
UPRIGHT = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE",
    8: "ROTATE_90",
}  # fmt: skip
SIDEWAYS = ("TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
DAMAGE = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)  # What Pillow raises for a bad file.


class BadPicture(ValueError):
    """A file cannot be used. The message is the predicate of a sentence whose subject is the image."""


def open_picture(data: bytes) -> "Image.Image":
    """Returns the file's first frame in RGB, upright and on white."""
    from PIL import Image

    with decoded(data, math.inf) as picture:
        turn = upright_turn(picture)
        flat = in_rgb(picture)
    flat.info = {}  # An image processor would apply the orientation again.
    return flat.transpose(Image.Transpose[turn]) if turn else flat


def checked_size(data: bytes, max_pixels: int) -> tuple[int, int]:
    """Returns the size that `open_picture` gives, and refuses the same files. It makes no copy of the pixels."""
    with decoded(data, max_pixels) as picture:
        in_rgb(picture.crop((0, 0, 1, 1)))  # A damaged palette fails only here.
        return (picture.height, picture.width) if upright_turn(picture) in SIDEWAYS else picture.size


@contextlib.contextmanager
def decoded(data: bytes, max_pixels: float) -> Iterator["Image.Image"]:
    """Checks the size before it decodes. Pillow's errors become `BadPicture`, also those of the block."""
    from PIL import Image

    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > max_pixels:
            size = f"{picture.width} x {picture.height}"
            raise BadPicture(f"has {size} pixels, which is over the limit of {max_pixels:,} (--max-image-pixels)")
        picture.load()
        yield picture
    except BadPicture:
        raise
    except Image.DecompressionBombError as error:
        raise BadPicture(f"has more pixels than the limit of {max_pixels:,} (--max-image-pixels)") from error
    except Image.UnidentifiedImageError as error:
        raise BadPicture("is not a PNG, JPEG, WebP or GIF file") from error
    except DAMAGE as error:
        raise BadPicture(f"is damaged or cut short ({error})") from error


def upright_turn(picture: "Image.Image") -> str | None:
    """Viewers ignore metadata that is damaged, where `ImageOps.exif_transpose` fails on tags that it cannot copy."""
    try:
        return UPRIGHT.get(picture.getexif().get(ORIENTATION, 1))
    except DAMAGE:
        return None


def in_rgb(picture: "Image.Image") -> "Image.Image":
    import numpy as np
    from PIL import Image

    if picture.mode == "I;16":  # Pillow scales colours of 16 bits, but clips greys.
        greys = np.asarray(picture)
        greys = np.where(greys == picture.info.get("transparency", -1), 255, greys >> 8)
        picture = Image.fromarray(greys.astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    colours = picture.convert("RGBA")
    flat = Image.new("RGB", picture.size, "white")
    flat.paste(colours, mask=colours)
    return flat
