"""LiBai: a training framework on OneFlow. Importing this package alone does not load OneFlow."""

__version__ = "0.1.0"
