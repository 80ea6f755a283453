"""Small language models, each written as another code base would write it.

A style's `build(dtype)` gives a loss, and its arguments. Parameters are float32.
"""
