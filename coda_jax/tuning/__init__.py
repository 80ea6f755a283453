"""Measures configs, and keeps the results in tables."""
