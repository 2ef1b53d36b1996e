"""Validated settings, presets, methods and victims. Nothing here imports torch."""
