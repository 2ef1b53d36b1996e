import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metacloak import InputError
from metacloak.files import atomic_write, remove_partial_files
from metacloak.imaging.writer import make_output_names, plan_output_paths, write_image_file


@given(st.lists(st.sampled_from(["a", "A", "a-2", "a-3", "\xe9", "e\u0301", "a.b"]), min_size=1))
def test_plan_output_paths_gives_distinct_names_on_any_file_system(tmp_path_factory, stems):
    directory = tmp_path_factory.getbasetemp() / "unused"
    targets = plan_output_paths([Path(f"{stem}.jpg") for stem in stems], directory)
    keys = [unicodedata.normalize("NFD", stem).lower() for stem in stems]
    assert len({unicodedata.normalize("NFD", t.name).lower() for t in targets}) == len(stems)
    for stem, key, target in zip(stems, keys, targets, strict=True):
        assert target.name == f"{stem}.png" or keys.count(key) > 1


@given(st.permutations(["a.jpg", "a.png", "a.webp", "a-2.jpg"]))
def test_make_output_names_is_independent_of_input_order(inputs):
    expected = {"a.jpg": "a.png", "a-2.jpg": "a-2.png", "a.png": "a-3.png", "a.webp": "a-4.png"}
    assert make_output_names([*map(Path, inputs)]) == [expected[name] for name in inputs]


def test_plan_output_paths_rejects_overlong_name(tmp_path):
    with pytest.raises(InputError, match="too long"):
        plan_output_paths([Path("a" * 251 + end) for end in (".jpg", ".png")], tmp_path)


def test_plan_output_paths_rejects_directory_that_holds_an_input(tmp_path):
    output = tmp_path / "out"
    (output / "deep").mkdir(parents=True)
    for file in output / "deep" / "a.jpg", tmp_path / "b.jpg":
        file.touch()
    (tmp_path / "to-inside.jpg").symlink_to(output / "deep" / "a.jpg")
    (output / "to-outside.jpg").symlink_to(tmp_path / "b.jpg")
    (tmp_path / "alias").symlink_to(output)
    for source in output / "deep" / "a.jpg", tmp_path / "to-inside.jpg", output / "to-outside.jpg":
        for directory in (
            output,
            tmp_path / "alias",
            output / "deep" / "..",
            output / "absent" / "..",
        ):
            with pytest.raises(InputError, match="holds the input"):
                plan_output_paths([source], directory)


def test_plan_output_paths_rejects_file_as_directory(tmp_path):
    (tmp_path / "a.png").write_text("mine")
    with pytest.raises(InputError, match="not a writable directory"):
        plan_output_paths([Path("a.jpg")], tmp_path / "a.png" / "out")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Photo 2024.05.01 at 10.15", "Photo 2024.05.01 at 10.15.png"),
        ("Photo 2024.05.01 at 10.15.JPEG", "Photo 2024.05.01 at 10.15.png"),
        ("anna.final", "anna.final.png"),
        ("saved.jpg_large", "saved.png"),
    ],
)
def test_output_name_drops_only_an_image_extension(name, expected):
    assert make_output_names([Path(name)]) == [expected]


def test_remove_partial_files_keeps_active_and_foreign_files(tmp_path):
    for name in f".{'a' * 32}.partial", ".download.partial":
        (tmp_path / name).write_text("left over")
    with atomic_write(tmp_path / "a.png") as file:
        file.write(b"new")
        remove_partial_files(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [".download.partial", "a.png"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_write_image_file_keeps_a_foreign_file(tmp_path, overwrite):
    (tmp_path / "a.png").write_text("mine")
    assert write_image_file(b"new", tmp_path / "a.png", overwrite) == tmp_path / "a-2.png"
    assert (tmp_path / "a.png").read_text() == "mine"


def test_interrupted_atomic_write_leaves_only_the_old_file(tmp_path):
    (tmp_path / "a.png").write_text("mine")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a.png") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
