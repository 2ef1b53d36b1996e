"""Checkpoints: exact resuming, locking, damage and deletion."""

import errno
import os
import subprocess
import sys
from contextlib import closing

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import metacloak
from metacloak import InputError, mini
from metacloak.protection import checkpoint, output_writer

FAST_SETTINGS = {"steps_per_round": 2, "training.sampling_steps": 2, "training.class_images": 1}
FRAME_SETTINGS = {"upload.zoom": False, "training.class_images": 0}
OPTIONS = {"model": "mini", "steps": 4, "device": "cpu", "settings": FAST_SETTINGS}
ADVDM_OPTIONS = OPTIONS | {"method": "advdm"}


@pytest.fixture(autouse=True)
def list_checkpoints(tmp_path, monkeypatch):
    """Save a checkpoint after every step, and return a function that lists the checkpoints."""
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda _: True)
    return lambda: list(tmp_path.glob("cache/checkpoints-1/*.safetensors"))


def interrupt_run(images, output_directory, step_count, **options):
    """Cancel a run after `step_count` steps. Return its result if it finishes sooner."""
    previous_stage = None
    with closing(metacloak.iter_protect(images, output_directory, **options)) as events:
        for event in events:
            if isinstance(event, metacloak.Result):
                return event
            if event.stage == previous_stage and event.stage in ("pool", "crafting"):
                step_count -= 1
            if not step_count:
                return None
            previous_stage = event.stage


def get_pixels(result):
    return [protected.image.tobytes() for protected in result.photos]


def raise_no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("image_count", "extra_options", "settings"),
    [
        (3, {}, {"surrogates_per_round": 2, "surrogates": 2, "steps": 3} | FRAME_SETTINGS),
        (
            1,
            {"method": "easpl"},
            {"look_ahead": 1, "surrogate_steps": 0, "timestep_search": 1, "steps": 2}
            | FRAME_SETTINGS,
        ),
        (1, {"method": "pid"}, {}),
        (1, {"method": "ace", "colour_bound": 0.06}, {"surrogate_steps": 1}),
    ],
)
def test_repeatedly_interrupted_run_gives_uninterrupted_pixels(
    make_image, tmp_path, list_checkpoints, monkeypatch, image_count, extra_options, settings
):
    monkeypatch.setattr("metacloak.cloak.schedule.MAX_GROUP_SIZE", 2)
    images = [make_image(seed=seed) for seed in range(image_count)]
    options = OPTIONS | extra_options | {"seed": 0, "settings": FAST_SETTINGS | settings}
    runs = (
        interrupt_run(images, tmp_path / "out", 3 + index % 2, **options) for index in range(20)
    )
    assert next(runs) is None and list_checkpoints()
    assert get_pixels(next(filter(None, runs))) == get_pixels(metacloak.protect(images, **options))
    assert not list_checkpoints()


def test_run_killed_while_saving_resumes_without_seed(tmp_path, list_checkpoints):
    source, output = mini.SAMPLES / "subject-1" / "1.png", tmp_path / "out"
    options = {"model": "mini", "method": "advdm", "steps": 4}
    program = f"""if True:
        import itertools, os, secrets, sys, metacloak
        from metacloak.protection import checkpoint
        save_indices, save_file = itertools.count(), checkpoint.save_file
        def save_or_exit(tensors, path, metadata):
            if next(save_indices) == 3:
                save_file(tensors, path.with_name(".tmpAbC123"), metadata)
                os._exit(137)
            save_file(tensors, path, metadata)
        checkpoint.save_file, checkpoint.Checkpoint.is_due = save_or_exit, lambda _: True
        secrets.randbits = lambda _: 5
        metacloak.protect(*sys.argv[1:], **{options})
    """
    command, environment = [sys.executable, "-c", program], os.environ | {"OMP_NUM_THREADS": "1"}
    assert subprocess.run([*command, source, output], env=environment).returncode == 137
    (path,) = list_checkpoints()
    assert not output.exists() and list(path.parent.rglob(".tmpAbC123"))
    assert (path.stat().st_mode | path.parent.stat().st_mode) & 0o077 == 0
    for legacy_name in ".tmpXyZ789", f"{'0' * 32}.partial":
        path.with_name(legacy_name).write_bytes(b"perturbation")

    *events, resumed = metacloak.iter_protect(source, output, **options)
    assert min(event.fraction for event in events if event.stage == "crafting") > 0.2
    assert get_pixels(resumed) == get_pixels(metacloak.protect(source, seed=5, **options))
    assert {path.suffix for path in path.parent.rglob("*")} <= {".lock"}


@pytest.mark.parametrize("change", ["image", "radius", "model", "damage"])
def test_changed_run_ignores_checkpoint(
    make_image, tmp_path, list_checkpoints, edited_mini, change
):
    options = ADVDM_OPTIONS | {"seed": 0, "model": edited_mini()}
    interrupt_run(make_image(), tmp_path / "out", 2, **options)
    image = make_image(seed=int(change == "image"))
    if change == "radius":
        options["radius"] = 2
    if change == "model":
        os.utime(options["model"] / "unet" / "config.json", (0, 0))
    if change == "damage":
        list_checkpoints()[0].write_bytes(list_checkpoints()[0].read_bytes()[:-100])
    events = []
    result = metacloak.protect(image, tmp_path / "out", on_progress=events.append, **options)
    assert not any(event.notice for event in events)
    assert get_pixels(result) == get_pixels(metacloak.protect(image, **options))


def test_full_output_disk_repeats_no_step(make_image, tmp_path, monkeypatch, list_checkpoints):
    images, options = [make_image(), make_image(seed=1)], ADVDM_OPTIONS | {"seed": 0}
    writers = iter([output_writer.write_image_file, raise_no_space])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(
            output_writer, "write_image_file", lambda *arguments: next(writers)(*arguments)
        )
        metacloak.protect(images, tmp_path / "out", **options)
    events = []
    partial_path = tmp_path / "out" / f".{list_checkpoints()[0].stem}.partial"
    partial_path.touch()  # as a kill would have left it
    result = metacloak.protect(images, tmp_path / "out", on_progress=events.append, **options)
    assert [event.stage for event in events].count("crafting") == 1  # the stage, without a step
    assert get_pixels(result) == get_pixels(metacloak.protect(images, **options))
    assert len(list((tmp_path / "out").iterdir())) == 2 and not list_checkpoints()


def test_full_cache_gives_one_notice_and_run_completes(make_image, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "save_file", raise_no_space)
    events, options = [], ADVDM_OPTIONS
    result = metacloak.protect(make_image(), tmp_path / "out", on_progress=events.append, **options)
    assert ["No space" in event.notice for event in events if event.notice] == [True]
    assert result.photos[0].path.exists()


def test_concurrent_run_is_rejected_or_leaves_checkpoint_unchanged(
    make_image, tmp_path, list_checkpoints
):
    options = ADVDM_OPTIONS | {"seed": 0}
    first = metacloak.iter_protect(make_image(), tmp_path / "a", **options)
    next(event for event in first if event.stage == "writing")
    content = list_checkpoints()[0].read_bytes()
    with pytest.raises(InputError, match="Another run"):
        metacloak.protect(make_image(), tmp_path / "a", **options)
    second = metacloak.protect(make_image(), tmp_path / "b", **options)
    assert list_checkpoints()[0].read_bytes() == content
    assert get_pixels(list(first)[-1]) == get_pixels(second)


def rewrite_checkpoint(path, *, keep_checksum, zeroed_tensor=None):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    if zeroed_tensor:
        tensors[zeroed_tensor].view(-1)[:2048] = 0
    save_file(tensors, path, metadata if keep_checksum else {"run": metadata["run"]})


@pytest.mark.parametrize(
    ("keep_checksum", "zeroed_tensor", "expected_resumed"),
    [
        (True, None, True),
        (True, "cloaks#1", False),
        (False, None, True),
        (False, "cloaks#0", False),
        (False, "generator#0", False),
    ],
)
def test_only_an_intact_checkpoint_is_resumed(
    make_image, tmp_path, list_checkpoints, keep_checksum, zeroed_tensor, expected_resumed
):
    options, events = ADVDM_OPTIONS | {"seed": 0}, []
    interrupt_run(make_image(), tmp_path / "out", 2, **options)
    rewrite_checkpoint(
        list_checkpoints()[0], keep_checksum=keep_checksum, zeroed_tensor=zeroed_tensor
    )
    result = metacloak.protect(make_image(), tmp_path / "out", on_progress=events.append, **options)
    assert any(event.notice for event in events) == expected_resumed
    assert get_pixels(result) == get_pixels(metacloak.protect(make_image(), **options))


def test_overwrite_repaths_subjects_before_the_interrupted_one(save_image, tmp_path):
    for seed, name in enumerate(["ann", "bo"]):
        save_image(f"people/{name}/a.png", seed)
    paths, options = (tmp_path / "people", tmp_path / "out"), ADVDM_OPTIONS
    first = metacloak.protect_subjects(*paths, seed=1, **options)
    old_pixels = [get_pixels(result) for result in first.values()]
    interrupt_run(tmp_path / "people/bo", tmp_path / "out/bo", 1, seed=2, overwrite=True, **options)
    second = metacloak.protect_subjects(*paths, seed=2, overwrite=True, **options)
    for previous_pixels, result in zip(old_pixels, second.values(), strict=True):
        assert get_pixels(result) != previous_pixels and result.photos[0].path.name == "a.png"


def test_success_deletes_superseded_checkpoint(make_image, tmp_path, list_checkpoints):
    options = ADVDM_OPTIONS
    interrupt_run(make_image(seed=2), tmp_path / "out", 1, **options)
    unrelated = list_checkpoints()
    interrupt_run(make_image(), tmp_path / "out", 1, **options)
    metacloak.protect([make_image(), make_image(seed=1)], tmp_path / "out", **options)
    assert list_checkpoints() == unrelated != []


def test_overwrite_of_several_subjects_resumes(save_image, tmp_path):
    for seed, name in enumerate(["ann", "bo"]):
        save_image(f"people/{name}/a.png", seed)

    def interrupt_second_subject(event):
        if event.stage == "crafting" and (tmp_path / "out/ann").exists():
            raise KeyboardInterrupt

    paths, options = (tmp_path / "people", tmp_path / "out"), ADVDM_OPTIONS
    with pytest.raises(KeyboardInterrupt):
        metacloak.protect_subjects(
            *paths, overwrite=True, on_progress=interrupt_second_subject, **options
        )
    results = metacloak.protect_subjects(*paths, overwrite=True, **options)
    assert [result.photos[0].done_before for result in results.values()] == [True, False]


def test_output_directory_with_the_cache_is_rejected(make_image, tmp_path):
    with pytest.raises(InputError, match="holds the cache"):
        metacloak.protect(make_image(), tmp_path, **OPTIONS)


def test_expired_checkpoint_is_deleted(make_image, tmp_path, list_checkpoints):
    options = ADVDM_OPTIONS
    interrupt_run(make_image(), tmp_path / "out", 1, **options)
    os.utime(list_checkpoints()[0], (0, 0))
    metacloak.protect(make_image(seed=1), tmp_path / "out", **options)
    assert not list_checkpoints()
