"""What a stage writes: checkpoints, curves, the model's card and reference, and its lock."""
