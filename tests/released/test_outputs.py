"""The files in `outputs` were written by version 0.1.0 with `OPTIONS`, once in each format."""

import hashlib
import shutil
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin

import metacloak
from metacloak import InputError
from metacloak.protection.checkpoint import Checkpoint

LEGACY = Path(__file__).with_name("outputs")
OPTIONS = {"model": "mini", "method": "photoguard", "steps": 6, "device": "cpu"}
PNG_RUN_NAME = "3c87a552f79ef7e827df7199bb13881b"


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    root = shutil.copytree(LEGACY, tmp_path / "workspace")
    (tmp_path / "cache").mkdir()
    shutil.move(root / "written-1", tmp_path / "cache")
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path / "cache"))
    return root


def read_pixels(path):
    with Image.open(path) as image:
        return image.tobytes()


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
def test_legacy_output_is_recognised_and_reused(workspace, suffix):
    original, legacy_file = workspace / "original.png", workspace / f"output/original.{suffix}"
    options, content = OPTIONS | {"format": suffix}, legacy_file.read_bytes()
    (copy,) = metacloak.protect(original, workspace / "second", **options).photos
    assert copy.reused_from == legacy_file and read_pixels(copy.path) == read_pixels(legacy_file)
    result = metacloak.protect(original, workspace / "output", **options)
    assert result.photos[0].done_before and not result.not_protected
    assert legacy_file.read_bytes() == content


def test_overwrite_adds_rights_to_legacy_output_and_keeps_its_cloak(workspace):
    text = PngImagePlugin.PngInfo()
    text.add_text("Copyright", "Anna")
    with Image.open(LEGACY / "original.png") as image:
        image.save(workspace / "original.png", pnginfo=text)
    metacloak.protect(workspace / "original.png", workspace / "output", overwrite=True, **OPTIONS)
    with Image.open(workspace / "output/original.png") as image:
        assert image.getexif()[0x8298] == "Anna"
        assert image.tobytes() == read_pixels(LEGACY / "output/original.png")


def test_legacy_output_without_receipt_is_named_and_replaceable(workspace, tmp_path):
    shutil.rmtree(tmp_path / "cache")
    paths = workspace / "original.png", workspace / "output"
    with pytest.raises(InputError, match="already has"):
        metacloak.protect(*paths, **OPTIONS)
    result = metacloak.protect(*paths, overwrite=True, **OPTIONS)
    assert f"{workspace / 'output/original.png'} (replaced)" in " ".join(result.warnings)


def test_legacy_output_with_the_original_pixels_is_cloaked_again(workspace, tmp_path):
    def get_receipt_path(content):
        name = hashlib.sha256(content + b"%d\0" % len(content)).hexdigest()[:32]
        return tmp_path / "cache/written-1" / f"{name}.json"

    target, text = workspace / "output/original.png", PngImagePlugin.PngInfo()
    receipt_path = get_receipt_path(target.read_bytes())
    with Image.open(target) as legacy, Image.open(workspace / "original.png") as original:
        text.add_itxt("XML:com.adobe.xmp", legacy.info["XML:com.adobe.xmp"])
        original.save(target, pnginfo=text)
    receipt_path.rename(get_receipt_path(target.read_bytes()))
    (photo,) = metacloak.protect(workspace / "original.png", workspace / "output", **OPTIONS).photos
    assert photo.path == target and read_pixels(target) != read_pixels(LEGACY / "original.png")


def test_checkpoint_keeps_its_legacy_name(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    events = metacloak.iter_protect(LEGACY / "original.png", tmp_path, **OPTIONS)
    next(event for event in events if event.fraction > 0.4)
    events.close()
    assert (cache / "checkpoints-1" / f"{PNG_RUN_NAME}.safetensors").exists()
