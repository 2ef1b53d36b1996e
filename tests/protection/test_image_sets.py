"""Sets of several images: repeated runs, subjects, directory trees, and arbitrary files."""

import io
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import metacloak
from metacloak import InputError, mini
from metacloak.auditing.pairing import read_paired_images
from metacloak.diffusion.gradients import GradientRunner
from metacloak.diffusion.trainer import Trainer
from metacloak.imaging.writer import FORMATS

FAST_OPTIONS = {"model": "mini", "method": "photoguard", "steps": 2, "device": "cpu"}


@pytest.fixture
def save_image_set(tmp_path, save_image):
    def save_images(name="photos", count=2, first_seed=0, size=(80, 64)):
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        for seed in range(first_seed, first_seed + count):
            save_image(f"{name}/{seed}.jpg", seed, size)
        return tmp_path / name

    return save_images


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def list_files(directory):
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def test_rerun_skips_finished_images_and_trains_on_them(save_image_set, tmp_path, monkeypatch):
    output, options = tmp_path / "out", FAST_OPTIONS | {"method": "ace"}
    set_sizes, events = [], []
    monkeypatch.setattr(Trainer, "step", lambda _, images, *__: set_sizes.append(len(images)))
    metacloak.protect(save_image_set(), output, **options)
    files = read_files(output)
    repeated = metacloak.protect(save_image_set(), output, on_progress=events.append, **options)
    assert {event.stage for event in events} == {"reading"}
    assert (read_files(output), repeated.resolution) == (files, 64)
    assert metacloak.dry_run(save_image_set(), output, **options).flops == 0

    extended = metacloak.protect(save_image_set(first_seed=2, count=1), output, **options)
    assert [protected.done_before for protected in extended.photos] == [True, True, False]
    assert read_files(output).items() > files.items() and len(read_files(output)) == 3
    assert set_sizes[-1] == 3  # the surrogate trains on the whole set, as an attacker would


@pytest.mark.parametrize("change", ["settings", "model", "weights", "original"])
def test_rerun_with_a_change_needs_overwrite(
    save_image_set, save_image, edited_mini, tmp_path, change
):
    directory, output = save_image_set(), tmp_path / "out"
    options = FAST_OPTIONS | {"model": edited_mini() if change == "weights" else "mini"}
    metacloak.protect(directory, output, **options)
    options |= {"settings": {"radius": 1}, "model": {"model": "mini2"}}.get(change, {})
    if change == "weights":
        shutil.copytree(mini.SECOND, options["model"], dirs_exist_ok=True)
    if change == "original":
        save_image("photos/0.jpg", seed=9)
    files = read_files(output)
    with pytest.raises(InputError, match=r"already has 0\.png.*`overwrite=True`"):
        metacloak.protect(directory, output, **options)
    assert read_files(output) == files
    metacloak.protect(directory, output, overwrite=True, **options)
    assert read_files(output).keys() == files.keys() and read_files(output) != files


def test_finished_image_keeps_its_file_after_rename_and_name_collision(
    save_image_set, save_image, tmp_path
):
    directory, output = save_image_set(count=3), tmp_path / "out"
    metacloak.protect(directory, output, **FAST_OPTIONS)
    files = read_files(output)
    (directory / "1.jpg").rename(directory / "beach.jpg")
    save_image("photos/0.bmp", seed=7)
    result = metacloak.protect(directory, output, **FAST_OPTIONS)
    assert {item.source.name: (item.path.name, item.done_before) for item in result.photos} == {
        "0.bmp": ("0-3.png", False),
        "0.jpg": ("0.png", True),
        "2.jpg": ("2.png", True),
        "beach.jpg": ("1.png", True),
    }
    assert read_files(output).items() > files.items()
    pairs = read_paired_images(directory, output, None, tmp_path / "audit")
    assert [image.name for image in pairs.protected] == [str(item.path) for item in result.photos]


def test_gradient_batch_size_is_bounded_for_large_set(make_image, monkeypatch):
    batch_sizes = []

    def return_ones(self, compute_loss, images, *_, **__):
        batch_sizes.append(len(images))
        return torch.ones_like(images)

    monkeypatch.setattr(GradientRunner, "compute_input_gradient", return_ones)
    images = [make_image(20 + 6 * index, 170 - 6 * index, index) for index in range(25)]
    result = metacloak.protect(images, seed=0, **FAST_OPTIONS | {"steps": 3})
    assert max(batch_sizes) <= 8 and sum(batch_sizes) == 3 * len(images)
    for image, protected in zip(images, result.photos, strict=True):
        change = np.asarray(protected.image, int) - image
        # The upsampling filter's side lobes reverse the gradient in a few rows beside a crop.
        assert (change < 0).mean() < 0.1 and change.mean() > 0.3


def test_protect_subjects_lists_files_of_no_subject(save_image_set, tmp_path):
    save_image_set("people/ann", count=1)
    save_image_set("people/cloud", count=0).joinpath(".a.jpg.icloud").touch()
    save_image_set("out", count=1)
    (tmp_path / "people/clip.mov").touch()
    results = metacloak.protect_subjects(tmp_path / "people", tmp_path / "out", **FAST_OPTIONS)
    names = {entry.path.name for entry in results["ann"].not_protected}
    assert names == {"clip.mov", "0.jpg", "cloud", ".a.jpg.icloud"}


def test_protect_subjects_validates_all_before_cloaking_any(save_image_set, tmp_path):
    ann, bo, output = save_image_set("ann"), save_image_set("bo"), tmp_path / "out"
    (bo / "cut.jpg").touch()
    with pytest.raises(InputError, match=r"bo: .*cut\.jpg"):
        metacloak.protect_subjects([ann, bo], output, **FAST_OPTIONS)
    with pytest.raises(InputError, match="same name"):
        metacloak.protect_subjects([ann, save_image_set("x/Ann")], output, **FAST_OPTIONS)
    assert not output.exists()


def test_protect_subjects_continues_after_verification_failure(save_image, tmp_path, monkeypatch):
    for seed, name in enumerate(["ann/a", "ann/b", "bo/c"]):
        save_image(f"people/{name}.jpg", seed)
    outcomes = iter([False, True, True])
    monkeypatch.setattr(
        "metacloak.protection.output_writer.has_perturbation", lambda *_: next(outcomes)
    )
    with pytest.raises(InputError, match=r"^ann: .*a\.jpg was not written[^\n]*: 2\.$"):
        metacloak.protect_subjects(tmp_path / "people", tmp_path / "out", **FAST_OPTIONS)
    assert list_files(tmp_path / "out") == ["ann/b.png", "bo/c.png"]


def test_recursive_mirrors_the_tree(save_image, tmp_path):
    for seed, name in enumerate(["a", "anna/a", "anna/selects/a", ".trash/a"]):
        save_image(f"shoot/{name}.jpg", seed)
    root = tmp_path / "shoot"
    (root / "anna/loop").symlink_to(root)
    (root / "anna/clip.mov").touch()
    expected = ["a.png", "anna/a.png", "anna/selects/a.png"]
    for done_before in False, True:
        result = metacloak.protect(root, root / "out", recursive=True, **FAST_OPTIONS)
        assert [protected.done_before for protected in result.photos] == [done_before] * 3
        assert "clip.mov" in [entry.path.name for entry in result.not_protected]
        assert list_files(root / "out") == expected
    metacloak.protect(root, tmp_path / "second", recursive=True, **FAST_OPTIONS)
    assert list_files(tmp_path / "second") == expected


def test_recursive_subjects_each_form_one_set(save_image, tmp_path):
    names = ["anna/rejects/a", "anna/selects/a", "bo/b"]
    for seed, name in enumerate(names):
        save_image(f"shoot/{name}.jpg", seed)
    paths = tmp_path / "shoot", tmp_path / "out"
    results = metacloak.protect_subjects(*paths, recursive=True, **FAST_OPTIONS)
    assert {name: len(result.photos) for name, result in results.items()} == {"anna": 2, "bo": 1}
    assert list_files(tmp_path / "out") == [f"{name}.png" for name in names]


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_resized_lossy_output_is_marked_and_pairs_with_original(
    save_image_set, tmp_path, output_format
):
    directory, output = save_image_set(count=3, size=(300, 201)), tmp_path / "out"
    options = FAST_OPTIONS | {"format": output_format, "max_size": 100}
    result = metacloak.protect(directory, output, **options)
    assert not result.not_protected
    with Image.open(result.photos[0].path) as image:
        assert (image.format, image.size) == (output_format.upper(), (100, 67))
        assert b"DMI-PROHIBITED" in image.info["xmp"] and not image.getexif()
    pairs = read_paired_images(directory, output, None, tmp_path / "audit")
    assert {image.load_pixels().size for image in pairs.clean + pairs.protected} == {(100, 67)}


@settings(max_examples=20)
@given(
    size=st.tuples(st.integers(12, 200), st.integers(12, 200)),
    input_type=st.sampled_from(
        [
            *(("png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
            *(("jpg", "L"), ("jpg", "RGB"), ("webp", "RGBA"), ("tiff", "RGB")),
        ]
    ),
    orientation=st.integers(1, 8),
    stem=st.text("aZ .-é写😀%$'[#", min_size=1, max_size=8),
    output_type=st.sampled_from([("png", None), ("png", 40), ("jpeg", None), ("webp", 90)]),
)
def test_any_image_is_cloaked_upright_or_rejected_by_name(
    tmp_path_factory, make_image, size, input_type, orientation, stem, output_type
):
    (extension, mode), (output_format, max_size) = input_type, output_type
    directory, exif = tmp_path_factory.mktemp("any"), Image.Exif()
    path, output = directory / f"x{stem}.{extension}", directory / "out"
    exif[0x0112] = orientation
    make_image(*size).convert(mode).save(path, exif=exif)
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    scale = min(1, (max_size or 200) / max(size))
    expected_size = tuple(round(side * scale) for side in upright.size)
    options = FAST_OPTIONS | {"format": output_format, "max_size": max_size, "radius": 2}
    options["steps"] = 3
    if min(expected_size) < 16 or max(size) > 10 * min(size):
        with pytest.raises(InputError) as error:
            metacloak.protect(path, output, **options)
        assert path.name in str(error.value) and not output.exists()
        return
    metacloak.protect(path, output, **options)
    (output_path,) = output.iterdir()
    assert output_path.name == path.stem + FORMATS[output_format].suffix
    with Image.open(output_path) as image:
        pixels = np.asarray(image.convert("RGB"), int)
    resized = upright.resize(expected_size, Image.Resampling.LANCZOS)
    change = np.abs(pixels - resized)
    if output_type == ("png", None):
        assert 1 <= change.max() <= 2  # 1 if no two crops of a long image overlap
    else:
        encoded = np.asarray(FORMATS[output_format].encode_and_decode(resized), int)
        assert 0 < change.mean() < np.abs(encoded - resized).mean() + 3
