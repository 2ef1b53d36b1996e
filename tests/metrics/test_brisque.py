import os

import numpy as np
import pytest
import torch
from PIL import Image

from metacloak.metrics.evaluator import load_evaluator

FILENAME = "brisque_svm_weights.pt"


@pytest.fixture
def evaluator(piq, checkpoint_directory, seeded_rng, make_image):
    weights = torch.randn(50) * 20, torch.rand(50, 36) * 2 - 1
    torch.save(weights, checkpoint_directory / FILENAME, _use_new_zipfile_serialization=False)
    return load_evaluator(["brisque"], [make_image()], "dog")


def test_brisque_matches_piq_at_256_pixels(piq, evaluator, make_image, add_noise):
    images = [add_noise(make_image(384, 320), sigma) for sigma in (2, 40)]
    resized = [image.resize((307, 256), Image.Resampling.BILINEAR) for image in images]
    pixels = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).float()
    expected = piq.brisque(pixels, data_range=255, reduction="none").tolist()
    assert abs(expected[0] - expected[1]) > 0.5
    assert evaluator.score_images(images) == {"brisque": pytest.approx(expected, abs=0.02)}
    assert evaluator.sources["brisque"].endswith(", definition 2")


def test_brisque_gives_blank_image_worst_score(evaluator, edge_case_images):
    scores = evaluator.score_images([Image.new("RGB", (64, 64)), *edge_case_images])["brisque"]
    assert len(scores) == 4
    assert scores[0] == 100


def test_brisque_is_unavailable_with_missing_or_unsafe_weights(
    piq, checkpoint_directory, make_image, unsafe_pickle, capfd
):
    environment = dict(os.environ)
    assert FILENAME in load_evaluator(["brisque"], [make_image()], "dog").unavailable["brisque"]
    torch.save(unsafe_pickle, checkpoint_directory / FILENAME)
    assert FILENAME in load_evaluator(["brisque"], [make_image()], "dog").unavailable["brisque"]
    assert not unsafe_pickle.marker_path.exists()
    assert dict(os.environ) == environment
    assert capfd.readouterr() == ("", "")
