"""The contract of `protect`, `iter_protect`, `dry_run` and `find_images` for one call."""

import struct
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from safetensors.torch import load_file, save_file

import metacloak
from metacloak import InputError, ModelError, NotFiniteError, Progress, Result
from metacloak.diffusion.trainer import Trainer

OPTIONS = {"model": "mini", "steps": 6, "device": "cpu", "settings": {"training.sampling_steps": 2}}
FAST_OPTIONS = {"model": "mini", "method": "photoguard", "steps": 2, "device": "cpu"}


def test_seed_determines_pixels(make_image, tmp_path, monkeypatch):
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path))  # the first run has no class images

    def compute_pixels(seed):
        return metacloak.protect(make_image(), seed=seed, **OPTIONS).photos[0].image.tobytes()

    random_state = torch.get_rng_state()
    assert compute_pixels(0) == compute_pixels(np.int64(0)) != compute_pixels(1)
    assert compute_pixels(None) != compute_pixels(None)
    assert torch.equal(random_state, torch.get_rng_state())


def test_cloak_for_two_models_differs_from_each_single_one(make_image):
    options = FAST_OPTIONS | {"seed": 0, "steps": 3}
    results = [
        metacloak.protect(make_image(), **options | {"model": models})
        for models in ("mini", "mini2", ["mini", "mini2"])
    ]
    assert results[2].model == "mini + mini2"
    assert len({result.photos[0].image.tobytes() for result in results}) == 3


def test_cloaked_input_gets_warning(make_image, tmp_path):
    first = metacloak.protect(make_image(), tmp_path, **FAST_OPTIONS)
    second = metacloak.protect(first.photos[0].path, **FAST_OPTIONS)
    assert "cloaked already" not in " ".join(first.warnings)
    assert "cloaked already" in " ".join(second.warnings)


def test_mixed_inputs_keep_size_and_mode_and_are_covered_to_the_edges(make_image, tmp_path):
    images = [make_image(300, 200), make_image(90, 180, 1).convert("L"), make_image(40, 30, 2)]
    images[0].save(tmp_path / "a.png")
    # The preset's budget rounds much of a cloak of radius 4 to zero, which would hide a gap.
    settings = {"budget.level": 1, "budget.grain": 0.4, "training.class_images": 0}
    options = OPTIONS | {"steps": 24, "radius": 4, "seed": 0, "settings": settings}
    result = metacloak.protect([tmp_path / "a.png", *images[1:]], tmp_path / "out", **options)
    assert [item.path.name for item in result.photos] == ["a.png", "image-2.png", "image-3.png"]
    for image, protected in zip(images, result.photos, strict=True):
        assert (protected.image.size, protected.image.mode) == (image.size, image.mode)
        change = np.abs(np.asarray(protected.image, int) - np.asarray(image, int))
        assert change.max() == 4
        edges = change[0], change[-1], change[:, 0], change[:, -1]
        assert min(edge.mean() for edge in edges) > change.mean() / 3


def test_arrays_and_tensors_give_the_cloak_of_the_pil_image(make_image):
    def compute_pixels(inputs):
        result = metacloak.protect(inputs, seed=0, **FAST_OPTIONS)
        return [protected.image.tobytes() for protected in result.photos]

    array = np.array(make_image())
    tensor = torch.from_numpy(array).permute(2, 0, 1) / 255
    expected = compute_pixels(make_image())
    assert compute_pixels(array) == expected
    assert compute_pixels(torch.stack([tensor, tensor]).requires_grad_()) == 2 * expected


@pytest.mark.parametrize(
    ("inputs", "expected_hint"),
    [
        (torch.full((3, 32, 32), -1.0), "floats in [0, 1]"),
        (np.zeros((32, 32, 7), np.uint8), "HWC"),
        (b"content", "a PIL image, a NumPy array, a torch tensor"),
        (None, "a PIL image, a NumPy array, a torch tensor"),
    ],
)
def test_unsupported_input_error_names_the_accepted_types(inputs, expected_hint):
    with pytest.raises(InputError) as error:
        metacloak.protect(inputs, **FAST_OPTIONS)
    assert expected_hint in error.value.hint


def test_output_has_no_metadata_except_the_opt_out(make_image, tmp_path):
    source, exif = tmp_path / "a.jpg", Image.Exif()
    exif[0x010E], exif[0x8825] = "secret", {1: "N"}
    make_image().save(
        source,
        "MPO",
        save_all=True,
        append_images=[make_image(seed=1)],
        exif=exif,
        xmp=b"secret",
        comment="secret",
        icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
    )
    original = source.read_bytes() + b"ftypmp42 secret video"
    source.write_bytes(original)

    (protected,) = metacloak.protect(source, tmp_path / "out", **FAST_OPTIONS).photos

    content, offset, chunks = protected.path.read_bytes(), 8, {}
    while offset < len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        chunks[chunk_type] = content[offset + 8 : offset + 8 + length]
        offset += 12 + length
    assert list(chunks) == [b"IHDR", b"sRGB", b"iTXt", b"IDAT", b"IEND"]
    xmp = ElementTree.fromstring(chunks[b"iTXt"].rpartition(b"\0")[2])
    assert {element.tag: element.text for element in xmp.iter() if element.text} == {
        "{http://ns.useplus.org/ldf/xmp/1.0/}DataMining": (
            "http://ns.useplus.org/ldf/vocab/DMI-PROHIBITED-AIMLTRAINING"
        )
    }
    assert source.read_bytes() == original
    assert list((tmp_path / "out").iterdir()) == [protected.path]


def test_progress_covers_every_stage_and_has_estimate_before_first_step(make_image):
    *events, result = metacloak.iter_protect([make_image(), make_image(seed=1)], **OPTIONS)
    assert isinstance(result, Result) and all(isinstance(event, Progress) for event in events)
    events_by_stage = {}
    for event in events:
        events_by_stage.setdefault(event.stage, []).append(event)
    expected = ["reading", "loading", "preparing", "class images", "pool", "crafting", "writing"]
    assert list(events_by_stage) == expected
    fractions = [event.fraction for event in events]
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1]) == (0, 1)
    for stage in "reading", "preparing":
        assert len({event.fraction for event in events_by_stage[stage]}) == 3
    assert events_by_stage["class images"][0].seconds_left > 0
    start, first_write, last_write = events_by_stage["writing"]
    assert start.fraction < 1 and first_write.seconds_left > last_write.seconds_left == 0


def test_protect_works_in_inference_mode(make_image):
    with torch.inference_mode():
        result = metacloak.protect(make_image(), **OPTIONS)
        assert not torch.is_grad_enabled()
    assert result.photos[0].image.tobytes() != make_image().tobytes()


@pytest.mark.parametrize("stage", ["crafting", "writing"])
def test_cancelled_batch_writes_nothing(make_image, tmp_path, stage):
    images = [make_image(), make_image(seed=1)]
    events = metacloak.iter_protect(images, tmp_path / "out", **FAST_OPTIONS)
    next(event for event in events if event.stage == stage)
    assert next(events).stage == stage
    events.close()
    assert not (tmp_path / "out").exists()


def test_inputs_are_validated_before_the_model_loads(tmp_path):
    (tmp_path / "a.jpg").touch()
    with pytest.raises(InputError, match="empty"):
        metacloak.protect(tmp_path, model="./absent")


@pytest.mark.parametrize("network", ["unet", "vae"])
def test_nan_weights_raise_and_write_nothing(make_image, edited_mini, tmp_path, network):
    model_directory = edited_mini()
    path = model_directory / network / "diffusion_pytorch_model.safetensors"
    weights = {key: value * torch.nan for key, value in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(NotFiniteError):
        metacloak.protect(make_image(), tmp_path / "out", **OPTIONS | {"model": model_directory})
    assert not (tmp_path / "out").exists()


def test_device_memory_error_becomes_model_error(make_image, monkeypatch):
    def raise_memory_error(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "step", raise_memory_error)
    with pytest.raises(ModelError, match="out of memory"):
        metacloak.protect(make_image(), **OPTIONS)


def test_oversized_pool_is_rejected_by_run_and_reported_by_dry_run(make_image):
    options = OPTIONS | {"preset": "paper", "settings": {"surrogates": 10**7}}
    with pytest.raises(ModelError, match=r"GB of main memory.*standard"):
        metacloak.protect(make_image(), **options)
    assert "GB of main memory" in metacloak.dry_run(make_image(), **options).warnings[-1]


def test_dry_run_has_the_warnings_of_the_run(make_image, tmp_path):
    make_image().save(tmp_path / "original.jpg")
    options = FAST_OPTIONS | {"settings": {"budget.level": 0.15, "random_start": 8}}
    forecast = metacloak.dry_run(make_image(), tmp_path, **options)
    result = metacloak.protect(make_image(), tmp_path, **options)
    assert forecast.warnings == result.warnings
    expected_phrases = "nothing real", "So few steps", "This budget", "Unprotected photos"
    for warning, phrase in zip(result.warnings, expected_phrases, strict=True):
        assert phrase in warning
    assert forecast.not_protected == result.not_protected
    assert [entry.path.name for entry in result.not_protected] == ["original.jpg"]


def test_notebook_html_shows_file_names_as_text(save_image, tmp_path):
    source = save_image("in/<script>&amp;.png")
    skipped = source.with_name("<img src=x>\udce9.mov")
    skipped.touch()
    for run_function in metacloak.dry_run, metacloak.protect:
        parser, tags, texts = HTMLParser(), set(), []
        parser.handle_starttag = lambda tag, _, tags=tags: tags.add(tag)
        parser.handle_data = texts.append
        run = run_function(source.parent, tmp_path / "out", **FAST_OPTIONS)
        parser.feed(run._repr_html_().encode().decode())
        assert "table" in tags and tags.isdisjoint({"script", "img"})
        assert str(source) in texts and f"Warning: {run.warnings[0]}" in texts
        assert any("<img src=x>\\udce9.mov (video)" in text for text in texts)


def test_find_images_separates_readable_files(save_image, tmp_path):
    readable = save_image("a.png")
    save_image("nested/b.png")
    (tmp_path / "cut.png").write_bytes(readable.read_bytes()[:900])
    (tmp_path / "clip.mov").touch()
    paths, skipped = metacloak.find_images(tmp_path)
    assert paths == [readable]
    reasons = {entry.path.name: entry.reason.partition(":")[0] for entry in skipped}
    assert reasons == {"clip.mov": "video", "cut.png": "cannot be read", "nested": "subfolder"}
