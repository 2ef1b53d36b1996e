"""Files that version 0.1.0 stored open unchanged, and the same seed gives the same pixels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import released_calls
import torch
from PIL import Image

import metacloak
from metacloak.benchmarking.records import Record
from metacloak.diffusion.model import LatentDiffusionModel
from metacloak.diffusion.trainer import Trainer

RELEASED_DIRECTORY = Path(__file__).parent


@pytest.fixture(autouse=True)
def match_recording_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("METACLOAK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("metacloak.diffusion.loading.get_file_signatures", lambda _: [])
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


@pytest.fixture
def forbid_sampling(monkeypatch):
    monkeypatch.setattr(
        LatentDiffusionModel,
        "sample_images",
        lambda *_: pytest.fail("a stored image was not reused"),
    )


def assert_matches_released_pixels(image):
    """Another CPU rounds differently, which flips a few sign steps. Another seed matches 25%."""
    with Image.open(RELEASED_DIRECTORY / "protected.png") as expected:
        assert np.mean(np.asarray(image) == np.asarray(expected)) > 0.95


def test_seed_gives_released_pixels():
    assert_matches_released_pixels(released_calls.run_protect(None).photos[0].image)


@pytest.mark.usefixtures("forbid_sampling")
def test_released_checkpoint_and_class_images_are_resumed(tmp_path, monkeypatch):
    shutil.copytree(RELEASED_DIRECTORY / "cache", tmp_path / "cache")
    training_steps, run_step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: training_steps.append(run_step(*args)))
    result = released_calls.run_protect(tmp_path / "output")
    assert 0 < len(training_steps) < 6  # of 8 in the whole run
    assert_matches_released_pixels(result.photos[0].image)


@pytest.mark.usefixtures("forbid_sampling")
def test_released_audit_stages_are_reused(tmp_path):
    output_directory = shutil.copytree(RELEASED_DIRECTORY / "audit", tmp_path / "audit")
    released_json = (output_directory / "results.json").read_text()
    expected = metacloak.Audit.model_validate_json(released_json)
    actual = released_calls.run_audit(output_directory)
    assert actual.verdict == expected.verdict
    for actual_trial, expected_trial in zip(actual.trials, expected.trials, strict=True):
        actual_mean = actual_trial.protected.means["mini-identity"].mean
        expected_mean = expected_trial.protected.means["mini-identity"].mean
        assert actual_mean == pytest.approx(expected_mean, abs=1e-4)
    released_keys = released_calls.list_key_paths(json.loads(released_json))
    assert released_keys <= released_calls.list_key_paths(json.loads(actual.to_json()))


def test_released_bench_stages_and_records_are_reused(tmp_path):
    output_directory = shutil.copytree(RELEASED_DIRECTORY / "bench", tmp_path / "bench")
    (record_path,) = output_directory.glob("grid/records/*.json")
    released_json = record_path.read_text()
    expected = Record.model_validate_json(released_json)
    result = released_calls.run_bench(output_directory)
    (actual,) = result.records
    assert (result.stages, actual.stages, actual.scores) == (0, expected.stages, expected.scores)
    released_keys = released_calls.list_key_paths(json.loads(released_json))
    assert released_keys <= released_calls.list_key_paths(json.loads(actual.to_json()))


def test_json_output_has_every_released_key(tmp_path):
    expected = json.loads((RELEASED_DIRECTORY / "json_keys.json").read_text())
    actual = released_calls.collect_json_keys(tmp_path)
    missing_keys = {name: set(keys) - set(actual[name]) for name, keys in expected.items()}
    assert missing_keys == {name: set() for name in expected}
