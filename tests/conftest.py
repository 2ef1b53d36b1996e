import gc
import json
import os
import random
import secrets
import shutil

import numpy as np
import pytest
import torch
from face_models import build_detector, build_recognizer
from hypothesis import settings
from PIL import Image

from metacloak import mini
from metacloak.diffusion.loading import load_model
from metacloak.diffusion.model_files import open_model_files
from metacloak.plugins import import_plugins

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the miniature gains more from a second worker than from a second thread


def pytest_collection_finish():
    gc.freeze()  # a victim collects garbage before each training, which can skip the imports


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report leaks at exit


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    os.environ["METACLOAK_CACHE"] = str(directory)
    return directory


@pytest.fixture(autouse=True)
def isolate_run_records(cache):
    """Delete receipts and checkpoints, so that no test reuses the cloaks of another."""
    yield
    for name in "written-1", "checkpoints-1":
        shutil.rmtree(cache / name, ignore_errors=True)


@pytest.fixture(autouse=True)
def fix_default_seeds(request, monkeypatch):
    """Make the seeds of runs that are given none differ within a test, but not between its runs."""
    monkeypatch.setattr(secrets, "randbits", random.Random(request.node.name).getrandbits)


@pytest.fixture(scope="session")
def make_image():
    """Return a function that makes a smooth, colorful image with no symmetry."""

    def make_smooth_image(width=80, height=64, seed=0):
        coarse = np.random.default_rng(seed).integers(30, 226, (4, 5, 3), dtype=np.uint8)
        return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)

    return make_smooth_image


@pytest.fixture
def load_cpu_model():
    """Load a model on the CPU in float32, where oracles agree closely."""

    def load_exact(name="mini", **options):
        return load_model(str(name), torch.device("cpu"), **{"dtype": torch.float32, **options})

    return load_exact


@pytest.fixture
def edited_mini(tmp_path):
    """Copy the miniature, and change values in one of its JSON files."""

    def edit_copy(file="model_index.json", **values):
        directory = shutil.copytree(mini.MODEL, tmp_path / "model")
        (directory / file).write_text(
            json.dumps(json.loads((directory / file).read_text()) | values)
        )
        return directory

    return edit_copy


@pytest.fixture(autouse=True)
def clear_plugins():
    """Remove what a test adds through `metacloak.register`."""
    yield
    import_plugins({})


@pytest.fixture(scope="session")
def face_options(tmp_path_factory):
    """The keywords of `protect` that select the small face models of `face_models`."""
    directory = tmp_path_factory.mktemp("face-models")
    models = {"face_detector": build_detector(), "face_model": build_recognizer()}
    for name, model in models.items():
        (directory / f"{name}.onnx").write_bytes(model.SerializeToString())
    return {name: str(directory / f"{name}.onnx") for name in models}


@pytest.fixture(scope="session")
def small_real_vae(tmp_path_factory):
    """Stable Diffusion's trained VAE from the hub, with a config that trains at 96 px."""
    directory = tmp_path_factory.mktemp("sd-vae")
    with open_model_files("sd-vae") as source:
        weight_name = "diffusion_pytorch_model.safetensors"
        shutil.copy(source.directory / weight_name, directory)
        config = json.loads((source.directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"sample_size": 96}))
    return directory
