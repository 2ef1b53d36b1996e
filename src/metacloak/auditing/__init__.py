"""The audit: train the attacker, score its pictures and report."""
