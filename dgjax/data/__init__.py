"""Images as people have them, found, checked and split into sources and targets. Nothing here needs JAX."""

from dgjax.data.images import Data, Images, Sources
from dgjax.data.load import load_data, load_images
from dgjax.data.readers.walk import find_images

__all__ = ["Data", "Images", "Sources", "find_images", "load_data", "load_images"]
