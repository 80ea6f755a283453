"""The PyTorch peers. They run in a process of their own, which never imports JAX."""
