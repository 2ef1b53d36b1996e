"""Compare `standard` with `paper` on real weights, and write a result that is safe to send.

Each SUBJECT is a directory with at least eight photos of one person, who has agreed to this.
An interrupted run resumes from the work directory, which holds images of them: keep it private.
`paper` takes hours for each subject, and about 75 GB of main memory.
"""

import argparse
import json
import time
from importlib.metadata import version
from pathlib import Path

from claims import PARTS, ComparisonConfig, Measurements, format_comparison, measure_subject
from scenes import SubjectId, load_portraits
from study import ExperimentConfig

import metacloak
from metacloak import PRESETS, VICTIMS
from metacloak.diffusion.devices import choose_device, get_device_name
from metacloak.diffusion.model_files import ALIASES
from metacloak.files import ensure_writable

FORMAT = 1


def measure_cost(config: ComparisonConfig, subject_id: SubjectId) -> Measurements:
    """Return the work and the time of one run of `standard`, with the model already cached."""
    options = {"model": config.experiment.surrogate, "device": config.experiment.device}
    options["steps"] = config.standard.steps
    images = load_portraits(subject_id, 512)[:4]
    flops, start_time = metacloak.dry_run(images, **options).flops, time.perf_counter()
    metacloak.protect(images, **options)
    return {"flops": flops, "seconds": time.perf_counter() - start_time}


def verify_claims(
    config: ComparisonConfig, subject_ids: list[SubjectId]
) -> tuple[dict[str, object], str]:
    """Return the result and its tables. The result holds no text that the user typed."""
    for subject_id in subject_ids:
        load_portraits(subject_id, 64)  # rejects a directory before hours of work
    subjects = [measure_subject(config, subject_id) for subject_id in subject_ids]
    models = {"surrogate": config.experiment.surrogate, "target": config.experiment.target}
    result = {
        "format": FORMAT,
        "versions": {name: version(name) for name in ("metacloak", "torch", "diffusers", "peft")},
        "device": get_device_name(choose_device(config.experiment.device)),
        **{role: name if name in ALIASES else "another" for role, name in models.items()},
        **{name: getattr(config, name).model_dump() for name in ("standard", "lora", "dreambooth")},
        "paper_steps": config.paper_steps,
        "seeds": config.seed_count,
        "cost": measure_cost(config, subject_ids[0]),
        "subjects": [{key: round(value, 4) for key, value in s.items()} for s in subjects],
    }
    return result, format_comparison(subjects)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add_argument, paper_steps = parser.add_argument, PRESETS["paper"].settings.steps
    add_argument("subjects", type=Path, nargs="+", metavar="SUBJECT")
    add_argument("--work", type=Path, default="verify-work", help="the work directory")
    add_argument("--result", type=Path, default="verify-result.json", help="the file to send")
    add_argument("--model", default=PRESETS["standard"].model, help="the surrogate")
    add_argument("--target", help="the attacker's model, if it differs")
    add_argument("--device", default="auto", help="as for protect")
    add_argument("--parts", choices=PARTS, nargs="+", default=PARTS[:3], help="what to check")
    add_argument("--paper-steps", type=int, default=paper_steps, help="the length of `paper`")
    add_argument("--seeds", type=int, default=1, help="trainings of each attacker")
    args = parser.parse_args()
    if min(args.paper_steps, args.seeds) < 1:
        parser.error("--paper-steps and --seeds must be at least 1")
    if args.result.is_dir():
        parser.error("--result must name a file, but it is a directory")
    experiment = ExperimentConfig(args.work, args.device, args.model, args.target or args.model)
    victims = VICTIMS["lora"], VICTIMS["dreambooth"]
    config = ComparisonConfig(experiment, *victims, args.paper_steps, args.parts, args.seeds)
    try:
        ensure_writable(args.result.parent).mkdir(parents=True, exist_ok=True)
        result, tables = verify_claims(config, args.subjects)
    except metacloak.MetaCloakError as error:
        raise SystemExit(str(error)) from None
    args.result.write_text(json.dumps(result, indent=1) + "\n")
    print(f"{tables}\n\nSend {args.result}, and nothing from {args.work}.")


if __name__ == "__main__":
    main()
