"""Images as people have them, found, checked and split into sources and targets. Nothing here needs JAX.

`readers` list any input as a manifest. `checking` maps its classes, finds its groups and opens its files.
`splitting` finds copies and divides the domains.
"""

from typing import TYPE_CHECKING, Any

from dgjax.data.images import Data, Images, Sources
from dgjax.data.readers.walk import find_images

if TYPE_CHECKING:
    from dgjax.data.load import load_data, load_images

__all__ = ["Data", "Images", "Sources", "find_images", "load_data", "load_images"]


def __getattr__(name: str) -> Any:
    """The loaders need Arrow, which would slow the start of every other verb."""
    if name not in __all__:
        raise AttributeError(name)
    from dgjax.data import load

    return getattr(load, name)
