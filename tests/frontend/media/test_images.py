import io
import struct
import weakref
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

from nybble.core.errors import MediaError
from nybble.frontend.media.images import open_image
from tests.support.media import BLACK, BLUE, CORNERS, GREEN, RED, WHITE, YELLOW, has_corners, image_file, picture

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8))
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def shown(source):
    still = open_image(source)
    image = still.decode()
    assert (image.mode, image.size) == ("RGB", still.size)
    return image


def pixels(source):
    return [tuple(pixel) for pixel in np.asarray(shown(source)).reshape(-1, 3).tolist()]


def exif(orientation):
    tags = Image.Exif()
    tags[0x112] = orientation
    return tags.tobytes()


def png(size, depth, colour_type, row=b"", transparent=None):
    header = struct.pack(">2I5B", *size, depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, transparent and b"tRNS" + transparent, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks if c)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("profile", [None, SRGB, b"broken", SRGB[:200]], ids=["none", "srgb", "broken", "cut"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_plain_file_gives_pillows_pixels(format, profile):
    data = image_file(NOISE, format, icc_profile=profile)
    assert shown(data).tobytes() == Image.open(io.BytesIO(data)).convert("RGB").tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "order"), list(enumerate(["0123", "1032", "3210", "2301", "0213", "2031", "3120", "1302"], 1))
)
def test_orientation(format, orientation, order):
    data = image_file(picture(), format, exif=exif(orientation))
    for source in (data, Image.open(io.BytesIO(data))):
        image = shown(source)
        assert image.size == ((64, 32) if orientation < 5 else (32, 64))
        assert has_corners(image, [CORNERS[int(corner)] for corner in order])
        assert shown(image).tobytes() == image.tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("damaged", [b"Exif\0\0nonsense", exif(6)[:18], exif(6)[:11], exif(99)])
def test_damaged_exif_is_ignored(format, damaged):
    assert has_corners(shown(image_file(picture(), format, exif=damaged)))


def test_a_tiff_keeps_its_size_whatever_its_xmp_says():
    assert has_corners(shown(image_file(picture(), "TIFF", tiffinfo={700: b'<a tiff:Orientation="6"/>'})))


@pytest.mark.parametrize("format", FORMATS)
def test_opening_decodes_nothing_and_decoding_keeps_nothing(format, monkeypatch):
    data, loads = image_file(picture(), format), []
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", loads.append)
        still = open_image(data)
    assert (still.size, loads) == ((64, 32), [])
    decoded = weakref.ref(still.decode())
    assert decoded() is None


def test_transparency_is_shown_on_white():
    rgba = Image.fromarray(np.array([[[255, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 128]]], np.uint8))
    for source in (rgba, rgba.convert("RGBa"), image_file(rgba), image_file(rgba, "WEBP", lossless=True)):
        assert pixels(source) == [RED, WHITE, (127,) * 3]
    for source in (image_file(rgba.convert("LA")), rgba.convert("LA").convert("La")):
        assert pixels(source)[1:] == [WHITE, (127,) * 3]

    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([*RED, *BLUE])
    assert pixels(image_file(palette, transparency=b"\x80\xff")) == [(255, 127, 127), BLUE]
    with_alpha = palette.convert("PA")
    with_alpha.putpixel((0, 0), (0, 0))
    for source in (with_alpha, image_file(palette, transparency=0), image_file(palette, "GIF", transparency=0)):
        assert pixels(source) == [WHITE, BLUE]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "transparent"),
    [
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x70", b"\0\7"),
        (8, 0, b"\7\0", b"\0\7"),
        (16, 0, b"\7\1\0\0", b"\7\1"),
        (8, 2, b"\1\2\3\0\0\0", b"\0\1\0\2\0\3"),
        (16, 2, b"abcdef" + bytes(6), b"abcdef"),
    ],
)
def test_a_transparent_colour_at_any_depth(depth, colour_type, row, transparent):
    assert pixels(png((2, 1), depth, colour_type, row, transparent)) == [WHITE, BLACK]


@pytest.mark.parametrize(
    ("format", "dtype", "levels"),
    [
        ("PNG", "<u2", [0, 13107, 65535]),
        ("TIFF", "<u2", [0, 13107, 65535]),
        ("TIFF", ">u2", [0, 13100, 65500]),
        ("TIFF", "<i4", [0, 13107, 65535]),
        ("TIFF", "<i4", [0, 2 * 10**8, 10**9]),
        ("TIFF", "<i4", [-1000, -600, 1000]),
        ("TIFF", "<f4", [np.nan, 0.2, 1.01]),
        ("TIFF", "<f4", [0, 51, 255]),
    ],
)
def test_deep_grey_is_scaled(format, dtype, levels):
    assert pixels(image_file(Image.fromarray(np.array([levels], dtype)), format)) == [BLACK, (51,) * 3, WHITE]


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "BMP"), ("LAB", "TIFF")])
def test_other_colour_spaces(mode, format):
    colours = [(204, 51, 51), (51, 204, 51), (51, 51, 204), WHITE]
    assert has_corners(shown(image_file(picture(colours=colours).convert(mode), format)), colours)


def test_one_bit():
    assert pixels(png((2, 1), 1, 0, b"\x80")) == [WHITE, BLACK]


def test_a_profile_is_applied():
    red_for_green = SRGB.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    for mode in ("RGB", "RGBA", "P"):
        data = image_file(picture().convert(mode), icc_profile=red_for_green)
        assert has_corners(shown(data), [GREEN, RED, BLUE, YELLOW])
    assert pixels(image_file(Image.new("L", (1, 1), 9), icc_profile=red_for_green)) == [(9, 9, 9)]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    assert has_corners(shown(image_file(picture(), format, save_all=True, append_images=[NOISE])))


@pytest.mark.parametrize("side", [9000, 10000, 60000])
def test_too_many_pixels_are_refused_from_the_header(side):
    gif = image_file(picture(), "GIF", disposal=2).replace(struct.pack("<2H", 64, 32), struct.pack("<2H", side, side))
    for data in (png((side, side), 8, 2), gif):
        with pytest.raises(MediaError, match="80,000,000"):
            open_image(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<html>", "is not a JPEG"),
        (image_file(picture((2, 2)), "PPM"), "is not a JPEG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b'<?xml version="1.0"?>\n<svg>', "SVG"),
        (b"%PDF-1.7", "PDF"),
        (b"GIF89a", "damaged"),
    ],
)
def test_other_files(data, message):
    with pytest.raises(MediaError, match=message):
        open_image(data)


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_file(format):
    data = image_file(NOISE, format)
    with pytest.raises(MediaError, match="cut short"):
        shown(data[: len(data) * 2 // 3])


def test_a_callers_image_is_left_alone():
    image = picture()
    image.info["exif"] = exif(1)
    shown(image).paste(BLACK, (0, 0, 64, 32))
    assert has_corners(image) and image.info == {"exif": exif(1)}


@pytest.mark.parametrize("records_its_size", [False, True])
def test_an_image_that_the_caller_turned_is_not_turned_again(records_its_size):
    tags = Image.Exif()
    tags[0x112] = 6
    if records_its_size:  # As cameras do.
        tags.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base.ExifImageWidth: 32, ExifTags.Base.ExifImageHeight: 64})
    photo = Image.open(io.BytesIO(image_file(picture().rotate(90, expand=True), "JPEG", exif=tags)))
    upright = [photo.rotate(-90, expand=True), photo.transpose(Image.ROTATE_270), ImageOps.exif_transpose(photo)]
    as_stored = [photo.convert("RGB"), photo.copy(), photo.resize((25, 51))] if records_its_size else []
    assert all(has_corners(shown(image)) for image in (photo, *upright, *as_stored))


def test_a_closed_image_is_not_called_damaged(tmp_path):
    NOISE.save(path := tmp_path / "a.png")
    with Image.open(path) as unread, path.open("rb") as file, Image.open(path) as read:
        on_a_file = Image.open(file)
        read.load()
    (emptied := NOISE.copy()).close()
    for image in unread, on_a_file, emptied:
        with pytest.raises(MediaError, match="has been closed"):
            shown(image)
    assert shown(read).tobytes() == NOISE.tobytes()
    with pytest.raises(MediaError, match="cut short"):
        shown(Image.open(io.BytesIO(path.read_bytes()[:2000])))


def test_arrays():
    array = np.asarray(picture())
    for layout in (array, array.transpose(2, 0, 1), np.asarray(picture().convert("RGBA"))):
        assert shown(layout).tobytes() == picture().tobytes()
    assert has_corners(shown(array[:, :, 0]), [WHITE, BLACK, BLACK, WHITE])
    for wrong in (array / 255, array[None], array[:, :, :2], array[:0]):
        with pytest.raises(MediaError):
            open_image(wrong)
