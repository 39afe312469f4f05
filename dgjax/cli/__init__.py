"""One module for each verb. They import JAX only once they run, so that `--help` is quick."""
