"""What names a stage: its settings, its data and its parents."""
