import pytest
import torch
import torch.nn.functional as F

from metacloak.purifiers.tiles import apply_in_tiles


@pytest.mark.parametrize("size", [(3, 5), (24, 24), (24, 25), (61, 130)])
@pytest.mark.parametrize("scale", [1, 4])
def test_apply_in_tiles_matches_untiled_output(size, scale):
    image = torch.rand(3, *size, generator=torch.Generator().manual_seed(0))
    tile_sides = set()

    def upscale_batch(batch):
        tile_sides.update(batch.shape[2:])
        return F.interpolate(batch, scale_factor=scale)

    expected = image.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    torch.testing.assert_close(apply_in_tiles(upscale_batch, image, 24, 8, scale), expected)
    assert tile_sides <= {8, 16, 24}


def test_apply_in_tiles_blends_overlap_linearly():
    offsets = iter([0.0, 1.0])
    result = apply_in_tiles(lambda batch: batch + next(offsets), torch.zeros(1, 24, 44), 24, 4)
    assert result[0, 5, 19:25].tolist() == [0, 0.125, 0.375, 0.625, 0.875, 1]
