"""Reuse of finished cloaks, output records, and files that must not be replaced."""

import errno
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import metacloak
from metacloak import InputError
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.config.presets import PREVIOUS_PRESET_SETTINGS, Preset
from metacloak.protection import output_records
from metacloak.protection.verification import has_perturbation

# With a random start and no seed, two cloaks of one image differ.
OPTIONS = {"model": "mini", "method": "photoguard", "steps": 2, "settings": {"random_start": 8}}


def run_protect(inputs, output_directory, **options):
    return metacloak.protect(inputs, output_directory, **OPTIONS | options)


def read_pixels(protected):
    with Image.open(protected.path) as image:
        return np.asarray(image, int)


def list_files(directory):
    return sorted(path.name for path in directory.iterdir())


def test_overwrite_keeps_unrelated_file(save_image, tmp_path):
    source, unrelated = save_image("in/a.jpg"), save_image("out/a.png", seed=5)
    content = unrelated.read_bytes()
    with pytest.raises(InputError, match=r"already has a\.png"):
        run_protect(source, tmp_path / "out")
    for radius in 4, 6:
        result = run_protect(source, tmp_path / "out", overwrite=True, radius=radius)
        assert list_files(tmp_path / "out") == ["a-2.png", "a.png"]
        assert np.abs(read_pixels(result.photos[0]) - Image.open(source)).max() == radius
    assert unrelated.read_bytes() == content
    assert [entry.path for entry in result.not_protected] == [unrelated]


def test_duplicates_share_one_cloak_and_get_a_warning(save_image, tmp_path):
    sources = [save_image(f"in/{name}.jpg", comment=name) for name in "abc"]
    forecast = metacloak.dry_run(sources, **OPTIONS)
    on_disk, in_memory = run_protect(sources[:2], tmp_path / "out"), run_protect(sources, None)
    outputs = on_disk.photos + run_protect(sources[2], tmp_path / "other").photos
    assert forecast.sources == sources[:1]
    assert [protected.path.name for protected in outputs] == ["a.png", "b.png", "c.png"]
    assert len({read_pixels(protected).tobytes() for protected in outputs}) == 1
    assert len({protected.image.tobytes() for protected in in_memory.photos}) == 1
    for run in forecast, on_disk, in_memory:
        assert f"{sources[1]} is a duplicate of {sources[0]}" in " ".join(run.warnings)


def test_moved_output_is_reused_and_deleted_output_is_named(save_image, tmp_path):
    source = save_image("in/a.jpg")
    expected = read_pixels(run_protect(source, tmp_path / "out").photos[0])
    (tmp_path / "archive/2024").mkdir(parents=True)
    moved = (tmp_path / "out/a.png").rename(tmp_path / "archive/2024/posted.png")
    (protected,) = run_protect(source, tmp_path / "out").photos
    assert protected.reused_from == moved and np.array_equal(read_pixels(protected), expected)
    moved.unlink()
    protected.path.unlink()
    assert "posted.png (not found)" in " ".join(run_protect(source, tmp_path / "out").warnings)


@pytest.mark.parametrize("paused_stage", ["crafting", "writing"])
def test_concurrent_overlapping_runs_write_one_cloak(save_image, tmp_path, paused_stage):
    shared, first_only, second_only = (save_image(f"in/{seed}.jpg", seed) for seed in range(3))
    first = metacloak.iter_protect([shared, first_only], tmp_path / "a", **OPTIONS)
    next(event for event in first if event.stage == paused_stage)
    second = run_protect([shared, second_only], tmp_path / "b")
    *_, result = first
    assert np.array_equal(read_pixels(result.photos[0]), read_pixels(second.photos[0]))


def test_image_of_two_subjects_gets_one_cloak(save_image, tmp_path):
    save_image("people/ann/both.jpg")
    save_image("people/bo/both.jpg")
    results = metacloak.protect_subjects(tmp_path / "people", tmp_path / "out", **OPTIONS)
    assert np.array_equal(*(read_pixels(result.photos[0]) for result in results.values()))


@pytest.mark.parametrize("output_format", ["png", "jpeg", "webp"])
def test_output_is_recognized_after_cache_loss(save_image, tmp_path, cache, output_format):
    source, output = save_image("in/a.jpg"), tmp_path / "out"
    content = run_protect(source, output, format=output_format).photos[0].path.read_bytes()
    for overwrite in False, True:
        shutil.rmtree(cache / "written-1")
        result = run_protect(source, output, format=output_format, overwrite=overwrite)
        assert result.photos[0].done_before and result.photos[0].path.read_bytes() == content
        assert (result.resolution, "nothing real" in result.warnings[0]) == (64, True)
    shutil.rmtree(cache / "written-1")
    with pytest.raises(InputError, match="already has"):
        run_protect(source, output, format=output_format, steps=3)


def test_edited_output_with_intact_metadata_is_not_done(save_image, tmp_path):
    source = save_image("in/a.jpg")
    (protected,) = run_protect(source, tmp_path / "out", format="jpeg").photos
    with Image.open(protected.path) as image:
        image.save(protected.path, quality=30, xmp=image.info["xmp"])
    with pytest.raises(InputError, match="already has"):
        run_protect(source, tmp_path / "out", format="jpeg")


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_lossy_format_is_encoded_from_the_png_cloak(save_image, tmp_path, output_format):
    source = save_image("in/a.jpg")
    (png,) = run_protect(source, tmp_path / "out").photos
    result = run_protect(source, tmp_path / "out", format=output_format, quality=97)
    expected = tmp_path / f"expected.{output_format}"
    png.image.save(expected, quality=97, subsampling=0)
    assert np.array_equal(read_pixels(result.photos[0]), Image.open(expected))
    assert "different cloak" not in " ".join(result.warnings)


@pytest.mark.parametrize("change", [{"steps": 3}, {"radius": 12}, {"model": "mini2"}])
def test_other_settings_make_a_new_cloak_and_name_the_earlier(save_image, tmp_path, change):
    source = save_image("in/a.jpg")
    (first,) = run_protect(source, tmp_path / "a").photos
    result = run_protect(source, tmp_path / "b", **change)
    assert not np.array_equal(read_pixels(result.photos[0]), read_pixels(first))
    assert f"earlier, different cloak: {first.path}." in " ".join(result.warnings)


def test_output_of_previous_preset_is_done_until_overwritten(save_image, tmp_path, monkeypatch):
    source, output = save_image("in/a.jpg"), tmp_path / "out"
    options = {"method": "metacloak", "settings": {"training.class_images": 0}}
    with monkeypatch.context() as patch:
        previous_preset = Preset(model="sd15", settings=PREVIOUS_PRESET_SETTINGS["standard"])
        patch.setitem(metacloak.PRESETS, "standard", previous_preset)
        (previous,) = run_protect(source, output, **options).photos
    content = previous.path.read_bytes()
    result = run_protect(source, output, **options)
    assert result.photos[0].done_before and "from version 0.1.0" in " ".join(result.warnings)
    (converted,) = run_protect(source, tmp_path / "other", format="jpeg", **options).photos
    assert converted.reused_from == previous.path and previous.path.read_bytes() == content
    result = run_protect(source, output, overwrite=True, **options)
    assert result.photos[0].distortion and previous.path.read_bytes() != content
    assert "from version 0.1.0" not in " ".join(run_protect(source, output, **options).warnings)


def test_input_that_is_a_finished_cloak_is_not_cloaked_twice(save_image, tmp_path):
    (first,) = run_protect(save_image("in/a.jpg"), tmp_path / "a").photos
    (second,) = run_protect(first.path, tmp_path / "b").photos
    assert np.array_equal(read_pixels(first), read_pixels(second))


@pytest.mark.parametrize("output_format", ["png", "jpeg"])
def test_unperturbed_image_is_not_written(save_image, tmp_path, cache, monkeypatch, output_format):
    sources = [save_image(f"in/{seed}.jpg", seed) for seed in range(2)]
    methods = iter([lambda _, image: image, AdditivePerturbation.apply_to_image])
    monkeypatch.setattr(AdditivePerturbation, "apply_to_image", lambda *args: next(methods)(*args))
    with pytest.raises(InputError, match=r"0\.jpg was not written"):
        run_protect(sources, tmp_path / "out", format=output_format)
    assert [path.stem for path in (tmp_path / "out").iterdir()] == ["1"]
    assert not list(cache.glob("checkpoints-1/*.safetensors"))


@pytest.mark.parametrize(("side", "expected"), [(0, False), (4, False), (155, True)])
def test_faint_local_cloak_counts_as_a_perturbation(side, expected):
    original = Image.new("RGB", (4000, 3000), (90, 90, 90))
    protected = original.copy()
    protected.paste((90, 90, 91), (0, 0, side, side))  # 155 px covers 0.2% of the frame
    assert has_perturbation(original, protected) == expected


def test_unusable_cache_gives_warning_and_run_completes(save_image, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike a read-only directory, this also stops root
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path / "file/cache"))
    source = save_image("in/a.jpg")
    options = {"method": "metacloak", "settings": {"training.sampling_steps": 2}}
    result = run_protect(source, tmp_path / "out", **options)
    assert "Cannot write output records" in " ".join(result.warnings)
    assert run_protect(source, tmp_path / "out", **options).photos[0].done_before


def test_record_is_restored_when_the_cache_has_space_again(save_image, tmp_path, monkeypatch):
    def raise_no_space(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = save_image("in/a.jpg")
    with monkeypatch.context() as patch:
        patch.setattr(output_records, "atomic_write", raise_no_space)
        assert "No space left" in " ".join(run_protect(source, tmp_path / "a").warnings)
    (first,) = run_protect(source, tmp_path / "a").photos
    assert run_protect(source, tmp_path / "b").photos[0].reused_from == first.path


def test_originals_at_any_depth_of_the_output_are_reported(save_image, tmp_path):
    save_image("people/ann/a.jpg")
    expected = [save_image(f"out/{name}.jpg", 1) for name in ("ann/x/y/b", "old/.c")]
    results = metacloak.protect_subjects(tmp_path / "people", tmp_path / "out", **OPTIONS)
    forecast = metacloak.dry_run(tmp_path / "people/ann", tmp_path / "out", **OPTIONS)
    for run in results["ann"], forecast:
        assert sorted(entry.path for entry in run.not_protected) == expected


def test_reading_notices_become_warnings(save_image, make_image):
    source = save_image("a.tif", save_all=True, append_images=[make_image(seed=1)])
    assert "has 2 pages" in " ".join(run_protect(source, None).warnings)
