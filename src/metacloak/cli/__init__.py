"""The command line, a thin consumer of the API."""

from metacloak.cli.display import ProgressDisplay

__all__ = ["ProgressDisplay"]
