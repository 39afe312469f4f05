"""From a catalog to sources and targets, with every group of images on one side."""
