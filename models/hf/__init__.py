"""Hugging Face's configs and checkpoints."""
