"""Benchmarks behind `libai bench`. Only the code that runs on the ranks imports OneFlow."""
