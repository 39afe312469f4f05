"""From a name, a path or arrays to a catalog of usable images, and all that is wrong with it."""
