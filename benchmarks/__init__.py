"""dgjax against plain PyTorch on the same machine. Run `python -m benchmarks --help`."""
