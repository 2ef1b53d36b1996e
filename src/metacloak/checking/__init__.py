"""Measure protected images without training a model."""
