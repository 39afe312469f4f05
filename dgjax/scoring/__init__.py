"""The table of predictions, and every score and interval that is made from it. Nothing here needs JAX."""
