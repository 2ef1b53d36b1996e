"""The algorithm: perturbations, surrogates, objectives and their loop. It does no file I/O."""
