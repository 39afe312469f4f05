"""Networks as Flax Linen modules, behind pure `init` and `apply` functions over plain dicts."""
