"""From a file's bytes to a network's input: decoding, the cache, and augmentation."""
