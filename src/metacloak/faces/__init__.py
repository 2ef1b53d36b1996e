"""Face detection, alignment and differentiable recognition."""
