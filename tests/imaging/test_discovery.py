import pickle
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from metacloak import InputError
from metacloak.imaging.directories import find_unprotected_outputs
from metacloak.imaging.discovery import (
    NoImagesError,
    list_icloud_placeholders,
    read_image_set,
    read_labeled_image_set,
)
from metacloak.imaging.reader import UnreadableImageError


def test_read_image_set_classifies_a_phone_export(tmp_path, make_image):
    for name in "a.JPG", "b.jpeg", "no extension":
        make_image().save(tmp_path / name, "JPEG")
    for name in ".DS_Store", "._a.JPG", "Thumbs.db", "a.AAE", "a.JPG.xmp", "a.MOV", "notes.txt":
        (tmp_path / name).write_text("x")
    (tmp_path / ".c.HEIC.icloud").touch()
    make_image().save(tmp_path / "a.DNG", "TIFF")  # Pillow would open its preview
    for name in "more", "out":
        (tmp_path / name).mkdir()

    image_set = read_image_set([tmp_path, tmp_path / "a.JPG"], tmp_path / "out")

    assert [path.name for path in image_set.paths] == ["a.JPG", "b.jpeg", "no extension"]
    assert {item.path.name: item.reason for item in image_set.skipped} == {
        ".c.HEIC.icloud": "not downloaded from iCloud",
        "a.DNG": "RAW file",
        "a.MOV": "video",
        "more": "subfolder",
        "notes.txt": "not a photo",
    }


def test_read_image_set_lists_a_second_name_of_one_file(tmp_path, make_image):
    make_image().save(tmp_path / "a.png")
    (tmp_path / "b.png").symlink_to("a.png")
    expected = {"b.png": f"the same file as {tmp_path / 'a.png'}"}
    assert get_skip_reasons(read_image_set(tmp_path)) == expected


def test_read_image_set_rejects_empty_name():
    with pytest.raises(InputError, match="name is empty"):
        read_image_set("")


def test_unreadable_image_error_has_fields_that_survive_pickling(tmp_path):
    path = tmp_path / "a.jpg_large"  # as a browser names a download
    path.touch()
    with pytest.raises(UnreadableImageError, match=r"^Among the clean .* cannot be read") as info:
        read_labeled_image_set(tmp_path, "clean")
    error = pickle.loads(pickle.dumps(info.value))
    assert (error.name, error.path, error.reason) == (str(path), path, "the file is empty")
    assert str(error) == str(info.value)


def test_read_image_set_rejects_opened_image_inside_output(tmp_path, make_image):
    make_image().save(tmp_path / "image-1.png")
    with pytest.raises(InputError, match="holds the input"):
        read_image_set(Image.open(tmp_path / "image-1.png"), tmp_path)


def test_read_image_set_reports_all_unreadable_images(tmp_path, make_image):
    make_image().save(tmp_path / "good.png")
    (tmp_path / "empty.png").touch()
    (tmp_path / "new.jxl").write_bytes(b"\xff\x0a")
    (tmp_path / "link.jpg").symlink_to("gone.jpg")
    (tmp_path / "notes.txt").write_text("x")
    with pytest.raises(InputError) as error:
        read_image_set([tmp_path, tmp_path / "typo.jpg", tmp_path / "notes.txt"])
    names = ["empty.png", "link.jpg", "new.jxl", "typo.jpg", "notes.txt"]
    assert all(n in line for n, line in zip(names, str(error.value).splitlines(), strict=True))


def test_no_images_error_lists_skipped_entries(tmp_path):
    (tmp_path / "holiday").mkdir()
    with pytest.raises(NoImagesError, match=r"No photos.*\n.*holiday") as info:
        read_image_set([tmp_path])
    assert get_skip_reasons(info.value) == {"holiday": "subfolder"}
    assert "`recursive=True`" in info.value.hint


@pytest.mark.parametrize("name", ["", "b.jpg", ".b.jpg.icloud"])
def test_icloud_placeholder_is_reported_however_it_is_named(tmp_path, make_image, name):
    (tmp_path / ".b.jpg.icloud").write_bytes(b"bplist00")
    image_set = read_image_set([make_image(), tmp_path / name])
    assert get_skip_reasons(image_set) == {".b.jpg.icloud": "not downloaded from iCloud"}
    assert list_icloud_placeholders(tmp_path) == image_set.skipped


@pytest.mark.parametrize(
    "convert",
    [
        lambda batch: batch,
        lambda batch: list(batch / 255),
        lambda batch: [torch.from_numpy(pixels).permute(2, 0, 1) for pixels in batch],
        lambda batch: (torch.from_numpy(batch).permute(0, 3, 1, 2) / 255).requires_grad_(),
        lambda batch: (torch.from_numpy(batch).permute(0, 3, 1, 2) / 255).half(),
    ],
)
def test_read_image_set_accepts_arrays_and_tensors(make_image, convert):
    expected = np.stack([make_image(), make_image(seed=1)])
    image_set = read_image_set(convert(expected))
    assert np.array_equal([image.load_pixels() for image in image_set.images], expected)
    assert image_set.paths == [None, None]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (np.full((32, 32, 3), 200.0), r"range from 200 to 200.*floats in \[0, 1\]"),
        (torch.full((3, 32, 32), torch.nan, dtype=torch.bfloat16), "range from nan"),
        (np.zeros((32, 32, 3), np.int64), "int64.*Pass uint8"),
        (np.zeros((32, 32, 5), np.uint8), r"shape \[32, 32, 5\]"),
        (np.zeros((0, 3, 32, 32)), r"shape \[0, 3, 32, 32\]"),
        (b"content", "type bytes.*Pass a path"),
        ([None], "type NoneType"),
    ],
)
def test_read_image_set_rejects_other_values(source, expected):
    with pytest.raises(InputError, match=expected):
        read_image_set(source)


def get_skip_reasons(image_set):
    return {item.path.name: item.reason for item in image_set.skipped}


@pytest.mark.parametrize("name", ["a.dng", "a.CR2", "a.mov", "a.json", "a.heic"])
def test_read_image_set_reads_jpeg_with_any_extension(tmp_path, make_image, name):
    make_image().save(tmp_path / name, "JPEG")
    assert read_image_set(tmp_path).paths == [tmp_path / name]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (b"\0\0\0\x18ftypmp42\0\0\0\0isommp42", "video"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  ", "video"),
        (b"\0\0\0\x08wide\0\0\0\0mdat", "video"),
        (b"\x1aE\xdf\xa3", "video"),
        (b"RIFF\0\0\0\0AVI LIST", "video"),
        (b"\0\0\0\x18ftypcrx \0\0\0\x01crx isom", "RAW file"),
        (b"II*\0\x10\0\0\0CR\x02\0", "RAW file"),
        # A DNG's first directory: NewSubfileType is "thumbnail", and SubIFDs is present.
        (b"II*\0" + struct.pack("<IHHHIIHHIII", 8, 2, 254, 4, 1, 1, 330, 4, 1, 38, 0), "RAW file"),
    ],
)
def test_read_image_set_skips_video_or_raw_with_image_extension(
    tmp_path, make_image, header, expected
):
    make_image().save(tmp_path / "a.png")
    (tmp_path / "b.HEIC").write_bytes(header + bytes(64))
    assert get_skip_reasons(read_image_set(tmp_path)) == {"b.HEIC": expected}


def test_read_image_set_lists_hidden_images(tmp_path, make_image):
    for name in "a.png", ".trashed-1-b.jpg":
        make_image().save(tmp_path / name)
    (tmp_path / "._a.png").write_bytes(b"\0\x05\x16\x07")
    assert get_skip_reasons(read_image_set(tmp_path)) == {".trashed-1-b.jpg": "hidden file"}
    assert [item.path.name for item in find_unprotected_outputs(tmp_path)] == [
        ".trashed-1-b.jpg",
        "a.png",
    ]


@pytest.mark.parametrize(
    ("mode", "color", "options"),
    [
        ("RGBA", (9, 9, 9, 0), {}),
        ("LA", (9, 0), {}),
        ("P", 0, {"transparency": 0}),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}),
        ("I;16", 900, {"transparency": 900}),
    ],
)
def test_read_image_set_skips_fully_transparent_image(tmp_path, mode, color, options):
    Image.new(mode, (32, 32), color).save(tmp_path / "blank.png", **options)
    visible = Image.new("RGBA", (32, 32))
    visible.paste((0, 0, 0, 255), (0, 0, 8, 8))
    visible.save(tmp_path / "visible.png")
    image_set = read_image_set(tmp_path)
    assert image_set.paths == [tmp_path / "visible.png"]
    assert get_skip_reasons(image_set) == {"blank.png": "fully transparent image"}
    with pytest.raises(InputError, match="image-1 is fully transparent"):
        read_image_set(Image.open(tmp_path / "blank.png"))
