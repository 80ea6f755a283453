"""Derives backward epilogues from forward ones, and fuses them along a chain. Internal."""
