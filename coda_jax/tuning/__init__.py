"""Measures the configs of a function's kernels."""
