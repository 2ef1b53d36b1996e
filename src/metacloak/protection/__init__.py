"""The `protect` command: its config, its runner, the output directory and checkpoints."""
