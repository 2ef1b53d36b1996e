"""Grids of cached stages, and the tables and plots of their results."""
