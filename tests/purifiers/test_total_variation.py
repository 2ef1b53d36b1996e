import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from metacloak.purifiers.total_variation import minimize_total_variation


def compute_equation_11(z, image, mask, weight, smoothing=0.0):
    """Return the objective at `z`. A positive `smoothing` makes it differentiable everywhere."""
    vertical = z.diff(dim=1, append=z[:, -1:])
    horizontal = z.diff(dim=2, append=z[:, :, -1:])
    variation = (vertical**2 + horizontal**2 + smoothing**2).sqrt().sum()
    return ((mask * (z - image)).square().sum() + smoothing**2).sqrt() + weight * variation


def test_solver_matches_scipy_optimum():
    generator = torch.Generator().manual_seed(0)
    image = torch.linspace(0.2, 0.7, 12) + 0.1 * torch.rand(3, 9, 12, generator=generator)
    mask = torch.rand(image.shape, generator=generator) > 0.05

    def compute_value_and_gradient(vector):
        z = torch.from_numpy(vector).view(image.shape).requires_grad_()
        value = compute_equation_11(z, image, mask, 0.06, smoothing=1e-4)
        return value.item(), torch.autograd.grad(value, z)[0].flatten().numpy()

    start = np.full(image.numel(), 0.5)
    optimum = minimize(
        compute_value_and_gradient, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-12}
    )
    expected = torch.from_numpy(optimum.x).view(image.shape).float()
    actual = minimize_total_variation(image, mask, 0.06)

    assert (mask * (expected - image)).abs().max() > 5 / 255  # the input is not the optimum
    assert (actual - expected).abs().max() < 0.5 / 255
    minimum = compute_equation_11(expected, image, mask, 0.06)
    assert compute_equation_11(actual, image, mask, 0.06) < minimum * 1.001


@pytest.mark.parametrize(("weight", "contrast"), [(0.15, 0.2), (0.7, 0.0)])
def test_solver_removes_edge_above_critical_weight(weight, contrast):
    """Moving both halves by d costs d * sqrt(4 * 4) and saves weight * 4 * 2d: equal at 0.5."""
    image = torch.tensor([0.4, 0.4, 0.6, 0.6]).expand(1, 4, 4)
    actual = minimize_total_variation(image, torch.ones(1, 4, 4, dtype=torch.bool), weight)
    expected = 0.5 + contrast * torch.tensor([-0.5, -0.5, 0.5, 0.5]).expand(1, 4, 4)
    torch.testing.assert_close(actual, expected, atol=0.5 / 255, rtol=0)


def test_solver_fills_masked_pixel_from_neighbors():
    image = torch.full((3, 64, 64), 0.25)
    image[1, 20, 30] = 1
    actual = minimize_total_variation(image, image < 1, 0.01)
    assert (actual - 0.25).abs().max() < 0.5 / 255
