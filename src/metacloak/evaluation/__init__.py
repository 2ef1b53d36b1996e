"""The cached stages that protect, purify, fine-tune and score, and their scheduler."""
