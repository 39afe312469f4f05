"""A model at a new site.

- `inputs`: whatever the user gives -> the site's images, with their labels if they have any.
- `heads` and `batch_norm`: the ways to adapt. `heads` works on features alone, in NumPy.
- `adapting`: `adapt`, which chooses a way and makes the new model, its reference and its card.

Each way changes weights once, so no prediction depends on another.
"""
