from unittest.mock import Mock

import pytest
import torch
import transformers

from metacloak.metrics import clip
from metacloak.metrics.evaluator import load_evaluator


@pytest.fixture
def run_clip(create_snapshot, seeded_rng):
    """Save a narrow random ViT-B/32. The function runs it through transformers' own pipeline."""
    directory = create_snapshot("openai/clip-vit-base-patch32")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(directory)
    layer_config = dict(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    config = transformers.CLIPConfig(
        text_config=layer_config
        | {"vocab_size": len(tokenizer), "eos_token_id": 2},  # as published
        vision_config=layer_config,
        logit_scale_init_value=4.60517,
    )
    network = transformers.CLIPModel(config).eval()
    network.save_pretrained(directory)

    @torch.no_grad()
    def run_network(images, prompts=("",)):
        pixels = transformers.CLIPImageProcessorPil()(images, return_tensors="pt")
        return network(**pixels, **tokenizer(list(prompts), padding=True, return_tensors="pt"))

    return run_network


@pytest.mark.parametrize(
    ("name", "class_name", "prompts"),
    [
        ("sds", "dog", ["a picture of dog", "a picture of non-dog"]),
        ("clip-iqac", "dog", ["a good photo of dog", "a bad photo of dog"]),
        ("clip-iqac", "Person", ["a good photo of face", "a bad photo of face"]),
    ],
)
def test_prompt_metric_matches_transformers_softmax(
    run_clip, make_image, name, class_name, prompts
):
    images = [make_image(300, 224 + 30 * seed, seed) for seed in range(4)]
    logits = run_clip(images, prompts).logits_per_image
    expected = torch.tanh((logits[:, 0] - logits[:, 1]) / 2)
    scores = load_evaluator([name], [make_image()], class_name).score_images(images)
    assert expected.std() > 0.02
    assert scores == {name: pytest.approx(expected.tolist(), abs=1e-3)}


def test_ims_clip_is_cosine_to_mean_reference(run_clip, make_image):
    images = [make_image(seed=seed) for seed in range(6)]
    embeddings = run_clip(images).image_embeds
    expected = torch.cosine_similarity(embeddings[3:], embeddings[:3].mean(0, keepdim=True))
    scores = load_evaluator(["ims-clip"], images[:3], "dog").score_images(images[3:])
    assert scores == {"ims-clip": pytest.approx(expected.tolist(), abs=1e-4)}


def test_clip_metrics_share_one_network(run_clip, edge_case_images, monkeypatch):
    load_network = Mock(wraps=clip.load_pretrained_network)
    monkeypatch.setattr(clip, "load_pretrained_network", load_network)
    evaluator = load_evaluator(["sds", "ims-clip", "clip-iqac"], edge_case_images, "dog " * 100)
    scores = evaluator.score_images(edge_case_images)
    assert load_network.call_count == 1
    assert [len(values) for values in scores.values()] == [3, 3, 3]
