import hashlib
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from metacloak import InputError
from metacloak.imaging.color_space import build_profile
from metacloak.imaging.reader import InputImage


def read_pixels(path):
    return InputImage(path, path.name).load_pixels()


def measure_max_error(actual, expected):
    return np.abs(np.asarray(actual, int) - np.asarray(expected, int)).max()


# How the stored array relates to the upright one, from the EXIF standard's table.
STORED_LAYOUTS = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "avif", "tiff", "heic"])
@pytest.mark.parametrize("orientation", STORED_LAYOUTS)
def test_load_pixels_applies_orientation_in_each_format(tmp_path, make_image, suffix, orientation):
    upright, exif, path = make_image(), Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = orientation
    quality = {} if suffix == "tiff" else {"quality": 98}
    stored = Image.fromarray(STORED_LAYOUTS[orientation](np.asarray(upright)))
    stored.save(path, exif=exif.tobytes(), **quality)
    assert InputImage(path, path.name).size == read_pixels(path).size == upright.size
    assert measure_max_error(read_pixels(path), upright) <= 16
    with Image.open(path) as opened:
        assert measure_max_error(InputImage(opened, "image").load_pixels(), upright) <= 16


def convert_p3_to_srgb(pixels):
    """The closed form, with the D65 matrix of CSS Color 4."""
    v = np.asarray(pixels) / 255
    linear = np.where(v <= 0.04045, v / 12.92, ((v + 0.055) / 1.055) ** 2.4)
    matrix = np.array(
        [[1.22494, -0.22494, 0], [-0.04206, 1.04206, 0], [-0.01964, -0.07864, 1.09827]]
    )
    mixed = (linear @ matrix.T).clip(0, 1)
    return (
        255 * np.where(mixed <= 0.0031308, 12.92 * mixed, 1.055 * mixed ** (1 / 2.4) - 0.055)
    ).round()


def make_cicp_options(primaries, curve):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([primaries, curve, 0, 1]))
    return {"pnginfo": chunks}


@pytest.mark.parametrize("declaration", ["profile", "png codes", "heic codes"])
def test_load_pixels_converts_display_p3(tmp_path, make_image, declaration):
    image = make_image()
    profile = build_profile(12)
    heic = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 0}
    name, options = {
        "profile": ("a.png", {"icc_profile": profile}),
        "png codes": ("a.png", make_cicp_options(12, 13)),
        "heic codes": ("a.heic", {"quality": -1, "chroma": 444, **heic}),
    }[declaration]
    image.save(tmp_path / name, **options)
    assert measure_max_error(image, convert_p3_to_srgb(image)) > 15
    assert measure_max_error(read_pixels(tmp_path / name), convert_p3_to_srgb(image)) <= 2


def test_load_pixels_ignores_profile_of_another_color_model(tmp_path, make_image):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for mode, expected_mode in ("L", "L"), ("CMYK", "RGB"):
        image = make_image().convert(mode)
        image.save(tmp_path / "a.tif", icc_profile=srgb)
        assert measure_max_error(read_pixels(tmp_path / "a.tif"), image.convert(expected_mode)) == 0


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_load_pixels_scales_16_bit_gray(tmp_path, suffix):
    samples = np.random.default_rng(0).integers(2**16, size=(20, 30), dtype=np.uint16)
    Image.fromarray(samples).save(tmp_path / f"a.{suffix}")
    assert measure_max_error(read_pixels(tmp_path / f"a.{suffix}"), (samples / 257).round()) == 0


@pytest.mark.parametrize(
    ("mode", "expected"), [("P", "RGB"), ("CMYK", "RGB"), ("1", "L"), ("RGBA", "RGB")]
)
def test_load_pixels_converts_other_modes(tmp_path, make_image, mode, expected):
    image = make_image().convert(mode)
    image.save(tmp_path / "a.tif")
    assert read_pixels(tmp_path / "a.tif").mode == expected
    assert measure_max_error(read_pixels(tmp_path / "a.tif"), image.convert(expected)) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_load_pixels_clears_transparent_pixels(tmp_path, make_image, mode):
    image = make_image()
    image.putalpha(Image.fromarray(np.tile(np.arange(80) >= 40, (64, 1))))
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / "a.png")
    pixels = np.asarray(read_pixels(tmp_path / "a.png"))
    assert (pixels[:, :40, :-1] == 255).all() and (pixels[:, :40, -1] == 0).all()
    assert (pixels[:, 40:, :-1] < 255).all() and (pixels[:, 40:, -1] == 255).all()


def test_load_pixels_returns_the_first_frame(tmp_path, make_image):
    make_image().save(
        tmp_path / "a.mpo", save_all=True, append_images=[make_image(seed=1)], quality=98
    )
    assert measure_max_error(read_pixels(tmp_path / "a.mpo"), make_image()) <= 12


@pytest.mark.parametrize(
    "suffix", ["jpg", "png", "webp", "avif", "tiff", "heic", "gif", "bmp", "jp2"]
)
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.9])
def test_input_image_rejects_truncated_file(tmp_path, suffix, fraction):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype="B")).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"cut\.{suffix}.*truncated"):
        read_pixels(path)


def test_input_image_rejects_heic_with_missing_tiles(tmp_path):
    path, pixels = tmp_path / "cut.heic", np.random.default_rng(0).integers(256, size=(256, 256, 3))
    Image.fromarray(pixels.astype("B")).save(path, tile_size=64)
    content = path.read_bytes()
    assert b"grid" in content
    path.write_bytes(content + b"a vendor's trailer, which is no box")
    assert read_pixels(path).size == (256, 256)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="truncated"):
        read_pixels(path)


def make_png_with_size(width, height):
    buffer = io.BytesIO()
    Image.new("L", (16, 16)).save(buffer, "PNG")
    data = buffer.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a JPEG"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL is not supported; convert"),
        (b"\xff\x0a\xfa\x7f", "JPEG XL is not supported; convert"),
        (b"8BPS\0\x01", "Photoshop is not supported; convert"),
        (make_png_with_size(16000, 16000), "250 MP"),
        (make_png_with_size(15, 100), "minimum of 16"),
        (make_png_with_size(100, 1001), "10 times"),
    ],
)
def test_input_image_error_names_file_and_cause(tmp_path, content, cause):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.jpg.*{cause}"):
        read_pixels(tmp_path / "a.jpg")


def test_oversized_bmp_is_rejected_without_reading_the_file(tmp_path, make_image, monkeypatch):
    path = tmp_path / "a.bmp"
    make_image().save(path)
    content = path.read_bytes()
    path.write_bytes(content[:18] + struct.pack("<II", 16000, 16000) + content[26:])
    monkeypatch.setattr(type(path), "read_bytes", None)
    with pytest.raises(InputError, match="250 MP"):
        read_pixels(path)


@pytest.mark.parametrize("suffix", ["jp2", "j2k"])
def test_jpeg_2000_is_decoded(tmp_path, make_image, suffix):
    make_image().save(tmp_path / f"a.{suffix}")
    assert measure_max_error(read_pixels(tmp_path / f"a.{suffix}"), make_image()) == 0


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif", "heic", "mpo"])
def test_further_pages_and_frames_produce_a_notice(tmp_path, make_image, suffix):
    path = tmp_path / f"a.{suffix}"
    make_image().save(path)
    assert InputImage(path, path.name).notices == []
    make_image().save(path, save_all=True, append_images=[make_image(seed=1), make_image(seed=2)])
    if suffix == "mpo":  # Pillow writes the type of a gain map, which is not a further image
        assert InputImage(path, path.name).notices == []
        content = bytearray(path.read_bytes())
        entries_offset = content.index(b"MPF\0") + 54
        for index in 1, 2:
            struct.pack_into("<I", content, entries_offset + 16 * index, 0x020002)  # stereo
        path.write_bytes(content)
    image = InputImage(path, path.name)
    (notice,) = image.notices
    assert notice.startswith(f"{path.name} has 3 {'pages' if suffix == 'tif' else 'frames'}")
    assert np.abs(np.asarray(image.load_pixels(), int) - make_image()).mean() < 6


def test_tiff_thumbnail_is_not_counted_as_a_page(tmp_path, make_image):
    thumbnail = make_image(20, 16)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    make_image().save(tmp_path / "a.tif", save_all=True, append_images=[thumbnail])
    assert InputImage(tmp_path / "a.tif", "a.tif").notices == []


def test_digest_is_that_of_the_unmodified_file(tmp_path, make_image):
    path = tmp_path / "a.jpg"
    make_image().save(path, comment="removed before decoding")
    content = path.read_bytes()
    expected = hashlib.sha256(content + f"{len(content)}\0".encode()).hexdigest()[:32]
    assert InputImage(path, path.name).digest == expected


def test_input_image_ignores_and_preserves_the_pillow_size_limit(tmp_path, make_image, monkeypatch):
    make_image().save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_pixels(tmp_path / "a.png").size == (80, 64)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_heic_without_the_extra_gives_the_install_command(tmp_path, make_image, monkeypatch):
    make_image().save(tmp_path / "a.heic")
    monkeypatch.delitem(Image.OPEN, "HEIF")
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read_pixels(tmp_path / "a.heic")
