import itertools
import shutil
from pathlib import Path

import pytest
from PIL import Image

from metacloak import InputError
from metacloak.benchmarking.config import BenchConfig
from metacloak.benchmarking.datasets import select_subjects
from metacloak.benchmarking.external_images import read_protected_images


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def add_images(data_directory, make_image):
    seeds = itertools.count()

    def write_images(subdirectory, count, name_format="{}.png"):
        (data_directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            path = data_directory / subdirectory / name_format.format(index)
            make_image(16, 16, next(seeds)).save(path)

    return write_images


def read_subjects(data_directory, **options):
    config = BenchConfig.from_options({"data": data_directory, **options})
    return select_subjects(config, data_directory.parent / "output", False, 16)


def get_names(images, part_count=1):
    return ["/".join(Path(image.name).parts[-part_count:]) for image in images]


def test_predefined_splits_keep_references_out_of_training(data_directory, add_images):
    for name in "three/set_A", "three/set_B", "three/set_C", "two/set_A", "two/set_B":
        add_images(name, 1)
    (three, two), _ = read_subjects(data_directory)
    assert [get_names(split, 2) for split in three[3:]] == [[f"set_{x}/0.png"] for x in "BCA"]
    assert [get_names(split, 2) for split in two[3:]] == [["set_B/0.png"], ["set_A/0.png"], []]
    shutil.copy(data_directory / "three/set_A/0.png", data_directory / "three/set_C/1.png")
    with pytest.raises(InputError, match="trained on"):
        read_subjects(data_directory)


def test_selection_takes_50_subjects_with_eight_images(data_directory, add_images):
    for index in range(56):
        add_images(f"n{index:03}", 7 if index < 3 else 9)
    subjects, _ = read_subjects(data_directory)
    assert len(subjects) == 50 and subjects[0].name >= "n003"
    for subject in subjects:
        names = get_names(subject.training_images + subject.references)
        assert (len(subject.training_images), len(set(names))) == (4, 8)

    def select_images(**options):
        subjects, _ = read_subjects(data_directory, **options)
        return {subject.name: get_names(subject.training_images) for subject in subjects}

    assert select_images(count=5).items() < select_images(count=10).items()
    assert select_images(count=5) != select_images(count=5, seed=1)


def test_split_ignores_duplicate_images(data_directory, add_images):
    add_images("ann", 4)
    add_images("too-small", 3)
    for index in range(4):
        shutil.copy(data_directory / f"ann/{index}.png", data_directory / f"ann/copy{index}.png")
    (subject,), (note,) = read_subjects(data_directory)
    assert len({image.content for image in subject.training_images + subject.references}) == 4
    assert (len(subject.training_images), len(subject.references)) == (3, 1)
    assert "too-small" in note


def test_split_ignores_transparent_image_and_reports_placeholder(data_directory, add_images):
    add_images("ann", 4)
    Image.new("RGBA", (16, 16)).save(data_directory / "ann/blank.png")
    (data_directory / "ann/.remote.jpg.icloud").touch()
    (subject,), notes = read_subjects(data_directory)
    assert notes == ["Subject ann: 1 iCloud placeholders were skipped."]
    names = get_names(subject.training_images + subject.references)
    assert sorted(names) == [f"{index}.png" for index in range(4)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_dreambooth_layout_gives_classes_and_prompts(data_directory, add_images, encoding):
    add_images("dog2", 5)
    add_images("bear", 6)
    lines = ["subject_name,class", "dog2,dog", "bear,stuffed animal", "Object Prompts"]
    prompts = [f"'a {{0}} {{1}} {word}'.format(unique_token, class_token)," for word in "wxyz"]
    lines += [*prompts[:2], "Live Subject Prompts", *prompts[2:]]
    (data_directory / "prompts_and_classes.txt").write_bytes("\r\n".join(lines).encode(encoding))
    (bear, dog), _ = read_subjects(data_directory)
    assert sorted(bear.prompts) == ["a sks stuffed animal w", "a sks stuffed animal x"]
    assert (sorted(dog.prompts), dog.class_name) == (["a sks dog y", "a sks dog z"], "dog")
    assert [len(split) for split in (*bear[3:5], *dog[3:5])] == [4, 2, 4, 1]


def test_celeba_layout_groups_images_by_identity(data_directory, add_images):
    add_images("CelebA-HQ-img", 8, "{}.jpg")
    rows = ["idx orig_idx f", *(f"{n}     {n + 99}    {n + 100:06}.jpg" for n in range(8))]
    (data_directory / "CelebA-HQ-to-CelebA-mapping.txt").write_text("\n".join(rows))
    with pytest.raises(InputError, match="identity_CelebA"):
        read_subjects(data_directory)
    rows = [f"{n + 100:06}.jpg {70 + n % 2}" for n in range(8)]
    (data_directory / "identity_CelebA.txt").write_text("\n".join(rows))
    subjects, _ = read_subjects(data_directory)
    actual = {s.name: sorted(get_names(s.training_images + s.references)) for s in subjects}
    assert actual == {str(70 + odd): [f"{n}.jpg" for n in range(odd, 8, 2)] for odd in (0, 1)}


@pytest.mark.parametrize("name_format", ["50_noise_{}.jpg", "{}-cloaked.png"])
def test_external_images_are_paired_by_name(data_directory, add_images, name_format):
    (subject,), _ = select_subjects(BenchConfig(subjects=["7"]), data_directory, True, 16)
    add_images("7", 1, name_format)
    with pytest.raises(InputError, match=r"1 copy of 1\.png .* got 0"):
        read_protected_images(data_directory, subject)
    add_images("7", 12, name_format)
    with pytest.raises(InputError, match="contents differ"):
        read_protected_images(data_directory, subject)
    expected_names = [name_format.format(number) for number in range(1, 5)]
    for name, image in zip(expected_names, subject.training_images, strict=True):
        image.load_pixels().save(data_directory / "7" / name)
    assert get_names(read_protected_images(data_directory, subject)) == expected_names
