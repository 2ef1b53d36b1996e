"""The FLOPs and the peak tensor memory of a run on four 512 px images, from the cost model."""

from pathlib import Path

import torch
from markdown_table import format_table

from metacloak.cost.estimates import RunEstimate, RunEstimator
from metacloak.cost.throughput import Throughput
from metacloak.protection.config import ProtectConfig
from metacloak.protection.forecast import estimate_portraits

REFERENCE = 271e15
"""The FLOPs of the schedule in the authors' released code, for four images."""
WORK_LIMITS = {"quick": 1.4e15, "standard": 6.8e15, "strong": 27e15}
_UNTIMED = Throughput(0, 0, 0, 0)


def count_work(model: str | Path, preset: str, micro_batch: int = 1) -> RunEstimate:
    """Count `preset` on `model` in half precision, as on a GPU. The result's time is meaningless.

    A `micro_batch` of 0 selects gradient checkpointing, as a small GPU does.
    """
    config = ProtectConfig.from_options({"model": model, "preset": preset}).cloak
    estimator = RunEstimator(torch.device("cpu"), torch.bfloat16, micro_batch, _UNTIMED)
    return estimate_portraits(config, 4, (512, 512), estimator)


def main() -> None:
    rows = []
    for preset, limit in WORK_LIMITS.items():
        flops = count_work("sd15", preset).flops
        rows.append([preset, f"{flops / 1e15:.2f}", limit / 1e15, f"1/{REFERENCE / flops:.0f}"])
    print(format_table(["Preset", "PFLOP", "Limit", "Of the authors' code"], rows))


if __name__ == "__main__":
    main()
