"""A model at a new site.

- `inputs` and `classes`: whatever the user gives -> the site's images, some of them labelled.
- `picking`: `pick`, which chooses the images to label.
- `heads` and `batch_norm`: the ways to adapt. `heads` works on features alone, in NumPy.
- `measuring`: cross-validation on the site's labels, also in NumPy.
- `operating_point`: a threshold that finds a given share of one class.
- `adapting`: `adapt`, which chooses a way and makes the new model, its reference and its card.
- `monitoring`: `monitor`, which tests later batches for drift.

Each way changes weights once, so no prediction depends on another.
"""
