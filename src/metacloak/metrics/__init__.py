"""Score generated images for identity and quality, and protected images for visibility."""
