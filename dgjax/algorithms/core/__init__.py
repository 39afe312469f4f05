"""What methods are built from: the interface, the gradient step, optimisers, losses and search ranges."""
