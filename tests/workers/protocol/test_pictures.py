"""Image files as phones and screenshot tools save them give the picture that a viewer shows."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from latentserve.workers.protocol.pictures import BadPicture, checked_size, open_picture

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8))


def saved(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows, **chunks):
    """A PNG written from its specification, for the kinds that Pillow cannot save."""

    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    extra = b"".join(chunk(name.encode(), data) for name, data in chunks.items())
    data = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + data + chunk(b"IEND", b"")


def words(*values):
    return struct.pack(f">{len(values)}H", *values)


def pair(mode, left, right):
    picture = Image.new(mode, (2, 1), left)
    picture.putpixel((1, 0), right)
    return picture


def paletted():
    picture = pair("P", 0, 1)
    picture.putpalette([*RED, *BLUE])
    return picture


TWO_PIXELS = {
    "alpha": (saved(pair("RGBA", (*RED, 255), (0, 0, 0, 0))), [RED, WHITE]),
    "half alpha": (saved(pair("RGBA", (*RED, 128), (*BLUE, 255))), [(255, 127, 127), BLUE]),
    "grey alpha": (saved(pair("LA", (9, 255), (9, 0))), [(9, 9, 9), WHITE]),
    "colour key": (saved(pair("RGB", RED, BLUE), transparency=BLUE), [RED, WHITE]),
    "palette": (saved(paletted()), [RED, BLUE]),
    "palette key": (saved(paletted(), transparency=1), [RED, WHITE]),
    "palette alphas": (saved(paletted(), transparency=bytes([128, 0])), [(255, 127, 127), WHITE]),
    "1 bit": (saved(pair("1", 0, 1)), [(0, 0, 0), WHITE]),
    "16-bit grey": (png(2, 1, 16, 0, [words(0x4040, 0xFFFF)]), [(64, 64, 64), WHITE]),
    "16-bit grey key": (png(2, 1, 16, 0, [words(0x4040, 0x2020)], tRNS=words(0x2020)), [(64, 64, 64), WHITE]),
    "16-bit grey alpha": (png(2, 1, 16, 4, [words(0x4040, 0xFFFF, 0, 0)]), [(64, 64, 64), WHITE]),
    "16-bit colour": (png(2, 1, 16, 2, [words(0xFFFF, 0, 0, 0x1010, 0x2020, 0x3030)]), [RED, (16, 32, 48)]),
    "16-bit alpha": (png(2, 1, 16, 6, [words(0xFFFF, 0, 0, 0xFFFF, 0, 0, 0, 0)]), [RED, WHITE]),
    "WebP alpha": (saved(pair("RGBA", (*RED, 255), (0, 0, 0, 0)), "WEBP", lossless=True), [RED, WHITE]),
    "GIF key": (saved(paletted(), "GIF", transparency=1), [RED, WHITE]),
}


@pytest.mark.parametrize("kind", TWO_PIXELS)
def test_each_kind_of_pixel_has_its_colour_on_white(kind):
    data, expected = TWO_PIXELS[kind]
    picture = open_picture(data)
    assert (picture.mode, [picture.getpixel((x, 0)) for x in (0, 1)]) == ("RGB", expected)


@pytest.mark.parametrize(("mode", "colour", "expected"), [("CMYK", (0, 255, 255, 0), RED), ("L", 80, (80, 80, 80))])
def test_a_jpeg_that_is_not_rgb_has_its_colour(mode, colour, expected):
    data = saved(Image.new(mode, (16, 16), colour), "JPEG", quality=100, progressive=True)
    assert open_picture(data).getpixel((8, 8)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP", "MPO"])  # A phone's JPEG with a gain map is an MPO.
def test_a_file_of_several_frames_gives_the_first(form):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in (RED, BLUE))
    data = saved(first, form, save_all=True, append_images=[second], lossless=True)
    assert open_picture(data).getpixel((8, 8)) == pytest.approx(RED, abs=2)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_every_orientation_is_undone_once(form):
    for orientation in range(10):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(NOISE, form, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        picture = ImageOps.exif_transpose(open_picture(data))
        assert (picture.size, picture.tobytes()) == (expected.size, expected.tobytes())
        assert checked_size(data, 100) == expected.size


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
def test_damaged_metadata_is_ignored(exif):
    assert open_picture(saved(NOISE, exif=exif)).tobytes() == NOISE.tobytes()


@pytest.mark.parametrize("side", [101, 30_000])
def test_the_size_is_refused_from_the_header_alone(side):
    with pytest.raises(BadPicture, match=r"limit of 10,000 \(--max-image-pixels\)"):
        checked_size(png(side, side, 8, 2, []), max_pixels=10_000)


@pytest.mark.parametrize("data", [b"", b"<svg/>", saved(NOISE, "BMP"), saved(NOISE, "TIFF"), saved(NOISE, "EPS")])
def test_other_formats_are_refused(data):
    with pytest.raises(BadPicture, match="not a PNG, JPEG, WebP or GIF"):
        open_picture(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_read_or_refused_and_raises_nothing_else(form):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "Maker"})
    whole = saved(NOISE, form, exif=exif)
    with pytest.raises(BadPicture):
        open_picture(whole[: len(whole) * 9 // 10 - 20])
    rng = random.Random(0)
    refused = 0
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            size = checked_size(bytes(data), max_pixels=10_000)
        except BadPicture:
            refused += 1
        else:
            assert open_picture(bytes(data)).size == size
    assert refused
