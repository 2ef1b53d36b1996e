"""Text for counts, durations, sizes and stages, shared by the command line and the web page."""

from metacloak.progress import ProgressStage

STAGE_LABELS: dict[ProgressStage, str] = {
    "reading": "Reading the photos",
    "loading": "Loading the model",
    "preparing": "Preparing the photos",
    "metrics": "Loading the metrics",
    "class images": "Generating class images",
    "pool": "Training surrogates",
    "crafting": "Computing the cloak",
    "purifying": "Purifying the photos",
    "strangers": "Sampling the untrained model",
    "attacking": "Training the attacker",
    "measuring": "Measuring the cloak",
    "checking": "Measuring the photos",
    "writing": "Writing the photos",
    "benching": "Running the stages",
    "tables": "Making the tables",
}


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which takes an s unless `count` is 1."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to seconds, minutes or hours."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


def format_size(byte_count: int) -> str:
    """Return `byte_count` in GB or MB."""
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"
