"""`Generator` and the parts of a search that users pass in, at the original LiBai's import paths."""
