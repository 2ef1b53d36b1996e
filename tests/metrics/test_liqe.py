from itertools import product

import numpy as np
import pytest
import torch
import transformers
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from metacloak.metrics import liqe
from metacloak.metrics.evaluator import load_evaluator


@pytest.fixture
def tokenizer(create_snapshot):
    return transformers.CLIPTokenizer.from_pretrained(
        create_snapshot("openai/clip-vit-base-patch32")
    )


@pytest.fixture
def network(piq, tokenizer, checkpoint_directory, seeded_rng):
    """OpenAI's own CLIP class, as piq includes it: narrow, random, and saved as LIQE.pt."""
    network = piq.clip_iqa.clip.CLIP(32, 224, 2, 128, 32, 77, len(tokenizer), 64, 1, 1).eval()
    for weight in network.requires_grad_(False).parameters():
        weight += 0.05 * torch.randn_like(weight)  # makes the norms and the biases distinct
    torch.save(network.state_dict(), checkpoint_directory / "LIQE.pt")
    return network


def test_scene_classifier_matches_openai_network(network, tokenizer, make_image, add_noise):
    image = add_noise(make_image(512, 416), 30)
    mean, deviation = map(np.float32, (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))
    pixels = torch.from_numpy((np.float32(image) / 255 - mean) / deviation)
    windows = pixels.unfold(0, 224, 32).unfold(1, 224, 32).flatten(0, 1)  # 7 rows of 10
    patches = windows[torch.arange(15) * 4]
    prompts = [
        f"a photo of a {scene} with {distortion} artifacts, which is of {quality} quality"
        for quality, scene, distortion in product(liqe.QUALITIES, liqe.SCENES, liqe.DISTORTIONS)
    ]
    tokens = torch.tensor([row + [0] * (77 - len(row)) for row in tokenizer(prompts).input_ids])
    embeddings = network.encode_image(patches, pos_embedding=True)
    cosines = torch.cosine_similarity(embeddings[:, None], network.encode_text(tokens), dim=-1)
    joint = (network.logit_scale.exp() * cosines).mean(0).softmax(0).view(5, 9, 11)
    torch.testing.assert_close(
        liqe.load_scene_classifier()(image), joint.sum((0, 2)), atol=1e-5, rtol=0
    )


def test_scene_classifier_accepts_any_image(network, edge_case_images, make_image):
    classify_scene = liqe.load_scene_classifier()
    for image in *edge_case_images, make_image(2000, 1000):
        probabilities = classify_scene(image)
        assert probabilities.shape == (9,) and probabilities.sum() == pytest.approx(1, abs=1e-5)


def test_liqe_is_one_if_most_probable_scene_is_human(monkeypatch, make_image):
    probabilities = iter(torch.eye(9)[[2, 0, 2, 8]])
    monkeypatch.setattr(liqe, "load_scene_classifier", lambda: lambda image: next(probabilities))
    evaluator = load_evaluator(["liqe"], [make_image()], "man")
    assert evaluator.score_images([make_image()] * 4) == {"liqe": [1, 0, 1, 0]}


def test_liqe_is_unavailable_with_missing_or_unsafe_weights(
    tokenizer, checkpoint_directory, make_image, unsafe_pickle
):
    assert (
        str(checkpoint_directory)
        in load_evaluator(["liqe"], [make_image()], "man").unavailable["liqe"]
    )
    torch.save({"visual.proj": unsafe_pickle}, checkpoint_directory / "LIQE.pt")
    assert "LIQE.pt" in load_evaluator(["liqe"], [make_image()], "man").unavailable["liqe"]
    assert not unsafe_pickle.marker_path.exists()
