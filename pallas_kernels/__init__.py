"""One persistent Hopper GEMM that takes any epilogue. Internal: use it through `coda_jax`."""
