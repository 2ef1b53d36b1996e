"""Image sets that take several batches."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metacloak
from metacloak.cloak.additive_perturbation import AdditivePerturbation
from metacloak.protection import batching
from metacloak.protection.checkpoint import Checkpoint
from metacloak.protection.lookup import CloakLookup

OPTIONS = {"model": "mini", "method": "photoguard", "steps": 2, "seed": 0}


@pytest.fixture
def images(make_image, monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_SIZE", 2)
    return [make_image(64, 64, seed) for seed in range(5)]


def run_until(events, *stages):
    """Consume `events` until each of `stages` has occurred in turn, and then cancel the run."""
    for stage in stages:
        next(event for event in events if event.stage == stage)
    events.close()


@given(st.lists(st.integers(100, 1000), max_size=70))
def test_batches_partition_images_within_limits(widths):
    sizes = [(width, 100) for width in widths]
    batches = [widths[indices] for indices in batching.split_into_batches(sizes)]
    assert [width for batch in batches for width in batch] == widths
    assert all(0 < len(batch) <= 20 and sum(batch) <= 3600.01 for batch in batches)


@pytest.mark.parametrize("has_output", [False, True])
def test_only_one_batch_of_perturbations_is_in_memory(images, tmp_path, monkeypatch, has_output):
    live_perturbations, live_counts = weakref.WeakSet(), []
    initialize = AdditivePerturbation.__init__

    def track_instance(perturbation, *arguments):
        initialize(perturbation, *arguments)
        live_perturbations.add(perturbation)
        live_counts.append(len(live_perturbations))

    monkeypatch.setattr(AdditivePerturbation, "__init__", track_instance)
    events, output = [], tmp_path if has_output else None
    result = metacloak.protect(images, output, on_progress=events.append, **OPTIONS)
    assert live_counts == [1, 2, 1, 2, 1]
    for original, protected in zip(images, result.photos, strict=True):
        assert 0 < np.abs(np.asarray(protected.image, int) - original).max() <= 2
        assert not protected.done_before
    fractions = [event.fraction for event in events]
    assert fractions == sorted(fractions) and fractions[-1] == 1


def test_rerun_keeps_finished_batches_and_plans_once_per_commit(images, tmp_path, monkeypatch):
    run_until(metacloak.iter_protect(images, tmp_path, **OPTIONS), "writing", "crafting")
    lookups, find_cloaks = [], CloakLookup.find_cloaks

    def count_lookup(lookup):
        lookups.append(lookup)
        return find_cloaks(lookup)

    monkeypatch.setattr(CloakLookup, "find_cloaks", count_lookup)
    result = metacloak.protect(images, tmp_path, **OPTIONS)
    assert [item.done_before for item in result.photos] == [True, True, False, False, False]
    assert len(lookups) == 1 + 2  # the validation, and the two remaining batches


def test_resumed_later_batch_gives_uninterrupted_pixels(images, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    settings = {"training.class_images": 0, "steps_per_round": 1, "surrogate_steps": 1}
    options = OPTIONS | {"method": "ace", "settings": settings}
    expected = metacloak.protect(images[:3], tmp_path / "whole", **options)
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path / "cache"))  # has no record of `expected`
    events = metacloak.iter_protect(images[:3], tmp_path / "out", **options)
    run_until(events, "writing", "crafting", "crafting")
    *events, result = metacloak.iter_protect(images[:3], tmp_path / "out", **options)
    assert any(event.notice for event in events)
    assert result.photos[2].image.tobytes() == expected.photos[2].image.tobytes()


def test_dry_run_counts_main_memory_of_one_batch(images):
    one, two, five = (
        metacloak.dry_run(images[:count], **OPTIONS).photo_memory_bytes for count in (1, 2, 5)
    )
    assert five == two == 2 * one > 2 * 5 * 64 * 64 * 3 * 4


@pytest.mark.usefixtures("images")
def test_added_image_does_not_restart_interrupted_batch(save_image, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    paths = [save_image(f"{name}.png", seed) for seed, name in enumerate("abc")]
    events = metacloak.iter_protect(paths[1:], tmp_path / "out", **OPTIONS)
    run_until(events, "crafting", "crafting")
    *events, result = metacloak.iter_protect(paths, tmp_path / "out", **OPTIONS)
    assert min(event.fraction for event in events if event.stage == "crafting") > 0.25
    assert [protected.path.name for protected in result.photos] == ["a.png", "b.png", "c.png"]


def test_verification_failure_does_not_stop_later_batches(images, tmp_path, monkeypatch):
    outcomes = iter([False, True, True, True, True])
    monkeypatch.setattr(
        "metacloak.protection.output_writer.has_perturbation", lambda *_: next(outcomes)
    )
    with pytest.raises(metacloak.InputError, match=r"^image-1 was not written[^\n]*$"):
        metacloak.protect(images, tmp_path, **OPTIONS)
    assert len(list(tmp_path.glob("*.png"))) == 4
