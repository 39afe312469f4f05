"""A group is a patient, or a picture with its copies, and all that these chain together."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from dgjax.data.checking.catalog import Catalog
from dgjax.data.images import Images, join
from dgjax.data.splitting import copies


def linked(found: Catalog, names: Sequence[str]) -> Catalog:
    """Merges the groups that share a picture, within the named domains. No other domain plays a part.

    A merged group takes the value of one of its patients, if it has any.
    """
    from scipy.sparse import coo_array, csgraph

    domains = [found.domains[name] for name in sorted(names)]
    images = join(domains)
    same = copies.identical(images)
    same = same[found.traits_of(images)["phash"][same[:, 0]] != 0]  # a blank tile ties no two patients
    pairs = np.concatenate([same, copies.near(found, domains)])
    if not len(pairs):
        return found

    values, node = np.unique(images.groups, return_inverse=True)
    graph = coo_array((np.ones(len(pairs)), tuple(node[pairs].T)), shape=(len(values), len(values)))
    _, component = csgraph.connected_components(graph, directed=False)
    patients_first = np.argsort(~is_patient(found, values), kind="stable")
    _, first = np.unique(component[patients_first], return_index=True)
    merged = values[patients_first[first]][component[node]]

    columns = np.split(merged, np.cumsum([len(each) for each in domains])[:-1])
    return found.replacing(
        [dataclasses.replace(each, groups=column) for each, column in zip(domains, columns, strict=True)]
    )


def is_patient(found: Catalog, groups: np.ndarray) -> np.ndarray:
    """Whether the data names each group, as opposed to its being just a picture."""
    return np.isin(groups, np.array(list(found.patients), np.uint64))


def patients_among(found: Catalog, groups: np.ndarray) -> list[str]:
    return sorted(found.patients[group] for group in set(groups.tolist()) if group in found.patients)


def of(sets: Sequence[Images]) -> np.ndarray:
    """The group of every image in some sets."""
    return np.concatenate([images.groups for images in sets])
