import numpy as np
import torch
from PIL import Image

from metacloak.metrics import miniature
from metacloak.mini.portraits import subject


@torch.no_grad()
def test_classifier_identifies_noisy_portraits_and_lowers_face_score():
    portraits = [subject(seed, 5) for seed in range(200, 220)]
    clean = [images[4] for images in portraits]
    noise = np.random.default_rng(0).normal(0, 25, (20, 16, 16, 3)).repeat(4, 1).repeat(4, 2)
    noisy_pixels = (np.stack(clean) + noise).clip(0, 255).astype(np.uint8)
    noisy = [Image.fromarray(pixels) for pixels in noisy_pixels]
    scorers = [miniature.load_scorer(images[:4], "person") for images in portraits]
    for images, min_accuracy in (clean, 1.0), (noisy, 0.8):
        similarities = np.array([scorer(images)["mini-identity"] for scorer in scorers])
        assert np.mean(similarities.argmax(0) == np.arange(20)) >= min_accuracy

    blank = [image.resize((1, 1)).resize((64, 64)) for image in clean]
    face_scores = [np.mean(scorers[0](images)["mini-face"]) for images in (clean, noisy, blank)]
    assert face_scores[0] > 0.85 and max(face_scores[1:]) < 0.6
