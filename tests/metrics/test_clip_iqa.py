import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageFilter
from safetensors.torch import save_file

from metacloak.metrics.evaluator import load_evaluator
from metacloak.mini.portraits import subject


def test_clip_iqa_matches_piq_at_224_pixels(
    piq, create_snapshot, seeded_rng, monkeypatch, make_image, add_noise, edge_case_images
):
    directory = create_snapshot("timm/resnet50_clip.openai")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(directory)
    network = piq.clip_iqa.clip.CLIP(32, 224, (1, 1, 1, 1), 8, None, 77, len(tokenizer), 64, 1, 1)
    network(torch.randn(2, 3, 224, 224), torch.zeros(1, 77, dtype=int))  # batch-norm statistics
    network.half().float().eval()
    save_file(network.state_dict(), directory / "open_clip_model.safetensors")
    ids = tokenizer(["Good photo.", "Bad photo."]).input_ids
    tokens = torch.tensor([row + [0] * (77 - len(row)) for row in ids])
    monkeypatch.setattr(piq.clip_iqa.clip, "load", lambda: network)
    monkeypatch.setattr(piq.clip_iqa, "download_tensor", lambda *args: tokens)

    images = [make_image(400, 320), add_noise(make_image(400, 320, seed=1), 60)]
    resized = [image.resize((280, 224), Image.Resampling.BILINEAR) for image in images]
    pixels = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2)
    expected = piq.CLIPIQA(data_range=255)(pixels).flatten().tolist()
    evaluator = load_evaluator(["clip-iqa"], images, "dog")
    scores = evaluator.score_images(images + edge_case_images)["clip-iqa"]
    assert evaluator.sources["clip-iqa"].endswith(", definition 2")
    assert abs(expected[0] - expected[1]) > 3e-4
    assert scores[:2] == pytest.approx(expected, abs=1e-5)
    assert all(0 < score < 1 for score in scores[2:])


def test_clip_iqa_real_weights_prefer_undamaged_image(piq, add_noise):
    (sharp,) = subject(1, count=1, size=224)
    try:
        hf_hub_download("timm/resnet50_clip.openai", "open_clip_model.safetensors")
    except OSError as error:  # the hub's own client, so that a bug in ours cannot cause a skip
        pytest.skip(f"the hub does not serve the weights: {type(error).__name__}")
    evaluator = load_evaluator(["clip-iqa"], [sharp], "person")
    assert not evaluator.unavailable
    damaged = add_noise(sharp.filter(ImageFilter.GaussianBlur(4)), 20)
    sharp_score, damaged_score = evaluator.score_images([sharp, damaged])["clip-iqa"]
    assert sharp_score > damaged_score + 0.1
