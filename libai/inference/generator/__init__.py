"""The package of Generator, which is not available yet."""
