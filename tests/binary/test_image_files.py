"""Image files as cameras and editors save them give the pixels that Pillow shows, or a message that names the cause."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from support import packwise, refusal, vision

SIZE = (96, 64)
"""The tiny Qwen takes this size as it is, either way up."""
ORIENTATION = 0x0112


@pytest.fixture(scope="module")
def model(seeing):
    return seeing("qwen3_vl").packed


@pytest.fixture(scope="module")
def photo():
    return Image.open(vision.photograph("chelsea.png")).convert("RGB").resize(SIZE)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def error(model, data, folder, expected=None):
    """The largest difference from `expected`, or from what Pillow shows on a white page. The file's name is no help."""
    (path := folder / "picture.dat").write_bytes(data)
    if expected is None:
        shown = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
    [ours] = vision.tiles(vision.projector_of(model), path)
    return np.abs(ours.astype(int) - np.asarray(expected)).max()


def png(width, height, depth, colour_type, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


FORMS = {
    **{f"PNG {mode}": ("PNG", mode, {}, 0) for mode in ["RGB", "L", "1", "P"]},
    **{f"PNG {mode}": ("PNG", mode, {}, 1) for mode in ["RGBA", "LA"]},
    "PNG with a clear colour": ("PNG", "P", {"transparency": 52}, 0),
    "JPEG": ("JPEG", "RGB", {}, 4),
    "JPEG 4:4:4": ("JPEG", "RGB", {"subsampling": 0}, 4),
    "JPEG progressive": ("JPEG", "RGB", {"progressive": True}, 4),
    "JPEG with restarts": ("JPEG", "RGB", {"restart_marker_rows": 1}, 4),
    "JPEG in RGB": ("JPEG", "RGB", {"keep_rgb": True}, 2),
    "JPEG grey": ("JPEG", "L", {}, 1),
    "JPEG CMYK": ("JPEG", "CMYK", {}, 4),
    "WebP": ("WEBP", "RGB", {}, 2),
    "WebP lossless": ("WEBP", "RGBA", {"lossless": True}, 1),
    "GIF": ("GIF", "P", {}, 0),
    "GIF with a clear colour": ("GIF", "P", {"transparency": 52}, 0),
}
"""The format, the mode, Pillow's options, and the grey levels by which decoders may differ."""


@pytest.mark.parametrize(("kind", "mode", "options", "levels"), FORMS.values(), ids=FORMS)
def test_each_form_gives_what_pillow_shows(model, photo, tmp_path, kind, mode, options, levels):
    image = photo.convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.linear_gradient("L").resize(SIZE))
    assert error(model, saved(image, kind, **options), tmp_path) <= levels


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "MPO"])
def test_of_several_frames_the_first_is_seen(model, photo, tmp_path, kind):
    data = saved(photo, kind, save_all=True, append_images=[ImageOps.invert(photo)], lossless=True)
    assert error(model, data, tmp_path) <= 4


@pytest.mark.parametrize(("kind", "orientation"), [*(("JPEG", each) for each in range(9)), ("PNG", 6), ("WEBP", 8)])
def test_exif_turns_it_upright(model, photo, tmp_path, kind, orientation):
    (exif := Image.Exif())[ORIENTATION] = orientation
    assert error(model, saved(photo, kind, exif=exif), tmp_path) <= 4


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_sixteen_bits_are_scaled_to_eight(model, photo, tmp_path, mode):
    """Pillow would clip the grey ones to white."""
    rows = (np.asarray(photo.convert(mode)).astype(np.uint16) * 257).astype(">u2")
    data = png(*SIZE, 16, 2 if mode == "RGB" else 0, [row.tobytes() for row in rows])
    assert error(model, data, tmp_path, photo.convert(mode).convert("RGB")) == 0


def test_a_video_after_a_jpeg_and_padding_in_its_header_are_ignored(model, photo, tmp_path):
    """Phones save their motion photos so, and some webcams pad."""
    padded = saved(photo, "JPEG").replace(b"\xff\xdb", bytes(8) + b"\xff\xdb", 1)
    assert error(model, padded + b"\0\0\0\x18ftypmp42" + bytes(range(256)) * 40, tmp_path) <= 4


def refused(model, data, folder):
    (path := folder / "picture.png").write_bytes(data)
    message = refusal("run", model, "What?", "--image", path, "-n", 1)
    assert str(path) in message
    return message


@pytest.mark.parametrize("form", ["PNG RGB", "JPEG", "JPEG progressive", "JPEG with restarts", "WebP", "GIF"])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_download_that_was_cut_short_is_refused(model, photo, tmp_path, form, share):
    kind, mode, options, _ = FORMS[form]
    data = saved(photo.convert(mode), kind, **options)
    assert "damaged or cut short" in refused(model, data[: max(int(share * len(data)), 20)], tmp_path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG, JPEG, WebP or GIF"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "not a PNG, JPEG, WebP or GIF"),
        (png(30_000, 30_000, 8, 2, []), "30000 by 30000 pixels"),
        (png(7_000, 7_000, 16, 6, []), "256 MB decoded"),
        (png(1_000, 4, 8, 2, []), "at most 200 times the other"),
        (png(8, 8, 8, 2, []).ljust(33 << 20), "limit of 32 MiB"),
    ],
    ids=["empty", "SVG", "HEIC", "pixels", "memory", "narrow", "bytes"],
)
def test_other_files_and_those_past_a_limit_are_refused_by_their_header(model, tmp_path, data, cause):
    assert cause in refused(model, data, tmp_path)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damaged_bytes_never_crash_it(model, photo, tmp_path, kind):
    random, data = np.random.default_rng(0), np.frombuffer(saved(photo, kind), np.uint8)
    for _ in range(12):
        damaged = data.copy()
        damaged[random.integers(0, random.choice([40, 600, len(data)]), 3)] = random.integers(0, 256, 3)
        (tmp_path / "picture").write_bytes(damaged)
        done = packwise("run", model, "What?", "--image", tmp_path / "picture", "-n", 1, code=(0, 1))
        assert "panicked" not in done.stderr
