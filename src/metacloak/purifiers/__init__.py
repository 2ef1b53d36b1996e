"""Purifiers: what an attacker or a platform does to images before training."""
