import functools
import importlib
import importlib.util
import json
import string
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from PIL import Image

QUALITY_EXTRA_DIRECTORY = Path(sys.prefix, "quality")
"""Where .ci/run installs piq and torchvision, so that the core cannot import them."""


@functools.cache
def import_piq_modules():
    """Import piq, and return its and torchvision's modules after removing them from sys.modules."""
    transformers.utils.is_torchvision_available()  # caches False, so transformers ignores it
    importlib.import_module("piq")
    names = [name for name in sys.modules if name.split(".")[0] in ("piq", "torchvision")]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def piq(monkeypatch):
    """The real piq, importable for one test."""
    if not importlib.util.find_spec("piq"):
        if not QUALITY_EXTRA_DIRECTORY.is_dir():
            pytest.skip("needs the quality extra")
        monkeypatch.syspath_prepend(QUALITY_EXTRA_DIRECTORY)
        for name, module in import_piq_modules().items():
            monkeypatch.setitem(sys.modules, name, module)
    return importlib.import_module("piq")


@pytest.fixture
def create_snapshot(tmp_path, monkeypatch):
    """Go offline with an empty hub cache. The function adds a snapshot with a CLIP tokenizer."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def create_directory(repository):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        directory = root / "snapshots" / ("0" * 40)
        directory.mkdir(parents=True)
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text(directory.name)
        characters = string.ascii_lowercase + string.digits + string.punctuation
        word_ends = [f"{character}</w>" for character in characters]
        tokens = [*characters, *word_ends, "<|startoftext|>", "<|endoftext|>"]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        (directory / "vocab.json").write_text(json.dumps(vocabulary))
        (directory / "merges.txt").write_text("#version: 0.2\n")
        return directory

    return create_directory


@pytest.fixture
def checkpoint_directory(tmp_path, monkeypatch):
    """An empty torch.hub directory, with downloads disabled."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    directory = tmp_path / "torch" / "hub" / "checkpoints"
    directory.mkdir(parents=True)
    return directory


@pytest.fixture
def seeded_rng():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="session")
def add_noise():
    def add_gaussian_noise(image, sigma, seed=0):
        noise = np.random.default_rng(seed).normal(0, sigma, np.shape(image))
        return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))

    return add_gaussian_noise


@pytest.fixture(scope="session")
def edge_case_images(make_image):
    """Images in each mode other than RGB, at sizes that every network must resize."""
    sizes = {"L": (1, 1), "LA": (300, 2), "RGBA": (41, 67)}
    return [make_image(*size).convert(mode) for mode, size in sizes.items()]


@pytest.fixture
def unsafe_pickle(tmp_path):
    """An object that creates its `marker_path` if it is unpickled."""

    class UnsafePickle:
        marker_path = tmp_path / "unpickled"

        def __reduce__(self):
            return Path.touch, (self.marker_path,)

    return UnsafePickle()
