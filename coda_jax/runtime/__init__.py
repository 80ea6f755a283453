"""Runs a program: on the kernel, in the interpreter, or on whole arrays. Internal."""
