"""What to run on a machine with an accelerator. Each part works in processes of its own.

Only those processes start JAX or PyTorch, so the command itself holds none of the device's memory.
"""
