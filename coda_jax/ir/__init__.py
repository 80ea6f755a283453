"""Epilogues as small graphs that no longer know tile sizes or jaxprs. Internal."""
