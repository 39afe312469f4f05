"""The pages that `evaluate` and `monitor` write with `--out`: the answer, charts and pictures."""
