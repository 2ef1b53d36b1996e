"""Compare `standard` with `paper` on a miniature, and print each target beside its measurement.

An interrupted run resumes from DIRECTORY. Use a new one after a change to the code.
"""

import argparse
from functools import partial
from pathlib import Path

from claims import PARTS, ComparisonConfig, format_comparison, measure_subject
from study import DREAMBOOTH, LORA, TEST_SUBJECTS, ExperimentConfig, map_subjects

from metacloak.diffusion.devices import choose_device

PAPER_STEPS = 600
"""On the miniature, the effect of `paper` stops increasing by this length."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--surrogate", default="mini", help="the miniature that is cloaked for")
    parser.add_argument("--target", default="mini", help="the miniature that attacks")
    parser.add_argument("--subjects", type=int, nargs="+", default=TEST_SUBJECTS)
    parser.add_argument("--paper-steps", type=int, default=PAPER_STEPS)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    experiment = ExperimentConfig(args.directory, args.device, args.surrogate, args.target)
    config = ComparisonConfig(experiment, LORA, DREAMBOOTH, args.paper_steps, args.parts)
    subjects = map_subjects(partial(measure_subject, config), args.subjects, args.workers)
    print(f"On the miniature; {choose_device(args.device)}.\n\n{format_comparison(subjects)}")


if __name__ == "__main__":
    main()
