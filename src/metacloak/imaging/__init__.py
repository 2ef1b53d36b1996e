"""Find, read and write images, and transform them differentiably."""
