from coda_jax.models.cli import main

main()
