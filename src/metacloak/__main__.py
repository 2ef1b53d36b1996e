"""Run the command line as `python -m metacloak`."""

from metacloak.cli.main import app

app(prog_name="metacloak")
