import peft
import torch
from torch import nn

from metacloak.diffusion.merged_lora import MergedLora


@torch.no_grad()
def test_merged_lora_matches_peft_and_restores_its_layers():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3, bias=False))
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0", "2"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, network)
    merged_lora, inputs = MergedLora(network), torch.randn(4, 5)
    addresses = set()
    for _ in range(2):
        expected = network(inputs)
        with merged_lora.apply():
            assert type(network[0]) is type(network[2]) is nn.Linear
            torch.testing.assert_close(network(inputs), expected)
            addresses.add(network[0].weight.data_ptr())
        assert torch.equal(network(inputs), expected)
        network[0].lora_B["default"].weight.add_(1)
        merged_lora.invalidate()
    assert len(addresses) == 1  # a CUDA graph keeps reading that address
