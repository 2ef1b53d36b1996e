"""The bundled miniature model and its sample subjects."""

from pathlib import Path

MODEL = Path(__file__).with_name("model")
"""The miniature, a diffusers model directory."""

SECOND = Path(__file__).with_name("second")
"""A miniature of another seed and shape, for ensembles and for transfer between models."""

SAMPLES = Path(__file__).with_name("samples")
"""One directory of images for each sample subject."""

JUDGE = Path(__file__).with_name("judge.safetensors")
"""The weights of the network that scores the miniature's pictures."""
RECOGNIZER = Path(__file__).with_name("recognizer.safetensors")
"""The weights of the network that the identity objective uses on the miniature."""
