"""Times coda_jax beside its peers. Run `python -m benchmarks --help`."""
