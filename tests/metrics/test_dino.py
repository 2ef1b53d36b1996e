import pytest
import torch
import transformers

from metacloak.metrics import weights
from metacloak.metrics.evaluator import load_evaluator
from metacloak.mini.portraits import subject

REPOSITORY = "facebook/dinov2-small"


def test_dino_real_weights_match_published_preprocessing(make_image):
    portraits = subject(1, count=3)
    references, images = portraits[:2], [portraits[2], make_image(333, 250), make_image(90, 161)]
    evaluator = load_evaluator(["dino"], references, "person")
    assert not evaluator.unavailable
    directory = weights.fetch_hub_files(REPOSITORY, ["preprocessor_config.json"])
    processor = transformers.BitImageProcessorPil.from_pretrained(directory)
    with torch.no_grad():
        network = transformers.AutoModel.from_pretrained(directory)
        tokens = network(**processor(references + images, return_tensors="pt"))[0][:, 0]
    cosines = torch.cosine_similarity(tokens[2:, None], tokens[None, :2], dim=-1)
    scores = evaluator.score_images(images)["dino"]
    assert scores == pytest.approx(cosines.mean(1).tolist(), abs=1e-4)
    assert scores[0] > max(scores[1:]) + 0.3
