from pathlib import Path

import pytest

from metacloak import InputError
from metacloak.auditing.pairing import read_paired_images
from metacloak.imaging.name_matching import NAME_RULE, match_copies
from metacloak.imaging.writer import FORMATS, write_image_file

OUTPUT_NAMES = {"a.jpg": "a.png", "a.webp": "a-2.png", "B.JPG": "b.png"}


@pytest.fixture
def write_pairs(tmp_path, make_image):
    """Return a function that writes originals and brighter copies, and returns both directories."""

    def write_directories(copy_names=OUTPUT_NAMES):
        clean, protected = tmp_path / "clean", tmp_path / "protected"
        for directory in clean, protected:
            directory.mkdir()
        for seed, (original_name, copy_name) in enumerate(copy_names.items()):
            make_image(seed=seed).save(clean / original_name)
            make_image(seed=seed).point(lambda value: value + 11).save(protected / copy_name)
        return clean, protected

    return write_directories


@pytest.mark.parametrize(
    "copy_names",
    [
        OUTPUT_NAMES,
        {"1.png": "noisy_1.png", "a_1.png": "noisy_a_1.png", "11.png": "noisy_11.png"},
        {"1.jpg": "1_eps_2.png", "2.jpg": "2_eps_2.png", "3.jpg": "3-Glazed.v2.png"},
    ],
    ids=["protect", "prefix", "suffix"],
)
def test_pairing_matches_names(write_pairs, copy_names):
    images = read_paired_images(*write_pairs(copy_names), None, None)
    pairs = zip(images.clean, images.protected, strict=True)
    assert {Path(clean.name).name: Path(copy.name).name for clean, copy in pairs} == copy_names
    assert images.references == images.clean and not images.held_out


def test_match_copies_requires_separator_and_reports_ambiguity():
    matches = match_copies(["1.jpg", "a.jpg"], ["11.png", "x_a.png", "y_a.png", "a_z.png"])
    assert matches == {"1.jpg": [], "a.jpg": ["x_a.png", "y_a.png"]}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("c.png", {}, r"c\.png has no clean original"),
        ("a.png", {"width": 90}, r"a\.png is 90 x 64 px, but .*a\.jpg is 80 x 64 px"),
        ("a.png", {"seed": 9}, r"a\.png does not show the same image"),
    ],
)
def test_pairing_names_mismatched_file(write_pairs, make_image, name, options, message):
    clean, protected = write_pairs()
    make_image(**options).save(protected / name)
    with pytest.raises(InputError, match=message):
        read_paired_images(clean, protected, None, None)


def test_pairing_states_name_rule_for_missing_copy(write_pairs):
    clean, protected = write_pairs()
    (protected / "b.png").unlink()
    with pytest.raises(InputError, match=r"B\.JPG has no protected copy") as error:
        read_paired_images(clean, protected, None, None)
    assert NAME_RULE in str(error.value)


def test_pairing_requires_three_images(write_pairs):
    with pytest.raises(InputError, match=r"at least 3 photos.*got 1"):
        read_paired_images(*write_pairs({"a.png": "a.png"}), None, None)


def test_pairing_rejects_swapped_directories(make_image, tmp_path):
    clean, protected = tmp_path / "clean", tmp_path / "protected"
    clean.mkdir()
    for seed in range(3):
        image = make_image(seed=seed)
        image.save(clean / f"{seed}.png")
        write_image_file(FORMATS["png"].encode(image), protected / f"{seed}.png", False)
    read_paired_images(clean, protected, None, None)
    with pytest.raises(InputError, match="clean photos first"):
        read_paired_images(protected, clean, None, None)


def test_pairing_rejects_training_image_as_reference(write_pairs):
    clean, protected = write_pairs()
    with pytest.raises(InputError, match="also a training photo"):
        read_paired_images(clean, protected, clean / "a.jpg", None)


@pytest.mark.parametrize("output_path", ["protected", "protected/report", "clean"])
def test_pairing_rejects_output_among_inputs(write_pairs, tmp_path, output_path):
    with pytest.raises(InputError, match="Choose another"):
        read_paired_images(*write_pairs(), None, tmp_path / output_path)
