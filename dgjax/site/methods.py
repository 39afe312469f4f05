"""Ways to move a model to a new site. Each changes weights once, so no prediction depends on another."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dgjax.model import Model, Tree, linear
from dgjax.model.heads import unit
from dgjax.model.linear import Examples, Head

SUPPORTS = 50  # of each class, for prototypes
SITE_SHARE = 0.5  # of batch norm's statistics


def shift(head: Head, bank: Examples, z: np.ndarray) -> Head:
    """Subtracts from every image how far the site's features lie from the sources' of the same classes.

        δ = mean(z − Σ p(class | z) · the sources' mean of that class)

    A sure model thus keeps a site's own class shares, and an unsure one centres the site's features.
    """
    return _moved(head, np.mean(z - special.softmax(linear.logits(head, z), 1) @ _means(head, bank), 0))


def with_labels(head: Head, bank: Examples | None, site: Examples) -> Head:
    """Fits the head again, on the site's images and as much on the bank, moved to lie among them."""
    if bank is None:
        return linear.fit(site, linear.shares(site.labels), 1.0, head)
    delta = linear.shares(site.labels).astype(np.float32) @ (site.features - _means(head, bank)[site.labels])
    both = Examples(
        np.concatenate([site.features, bank.features + delta]), np.append(site.labels, bank.labels)
    )
    weights = np.append(linear.shares(site.labels), linear.shares(bank.labels))
    weights /= np.bincount(both.labels, weights)[both.labels]  # even for a class that the site lacks
    return linear.fit(both, weights / weights.sum(), 0.1, _moved(head, delta))


def prototypes(head: Head, z: np.ndarray) -> Head:
    """T3A (Iwasawa and Matsuo, 2021): a class's template is the mean of its weights and its surest images.

    Here the templates are made once. They are scaled to the old head's logits, and averaged with it.
    """
    old = linear.logits(head, z)
    entropy, predicted = special.entr(special.softmax(old, 1)).sum(1), old.argmax(1)
    surest = np.argsort(entropy, kind="stable")
    supports = [unit(z[surest[predicted[surest] == k][:SUPPORTS]]) for k in range(old.shape[1])]
    kernel = unit(unit(head["kernel"].T) + np.stack([own.sum(0) for own in supports])).T
    scale = old.std(1).mean() / ((z @ kernel).std(1).mean() + 1e-12)
    return {"kernel": (head["kernel"] + scale * kernel) / 2, "bias": head["bias"] / 2}


@jax.jit
def batch_statistics(model: Model, images: jax.Array) -> Tree:
    """What the encoder's batch norm measures on one batch, as in AdaBN (Li et al., 2017)."""

    def measure(member: Model) -> Tree:
        def after(value: float) -> Tree:
            stats = jax.tree.map(lambda old: jnp.full_like(old, value), member.stats["encoder"])
            filled = Model(member.spec, member.params, member.stats | {"encoder": stats})
            return filled.encode(images, train_bn=True)[1]

        # An update gives (1 − m) · old + m · measured, whatever the layer's momentum m.
        return jax.tree.map(lambda zero, one: zero / (1 - one + zero), after(0), after(1))

    measured = [measure(member) for member in model.members]
    return measured[0] if len(measured) == 1 else jax.tree.map(lambda *each: jnp.stack(each), *measured)


def _means(head: Head, bank: Examples) -> np.ndarray:
    """`[class, feature]`. A class that the bank lacks gets the mean of all."""
    rows = (bank.features[bank.labels == k] for k in range(len(head["bias"])))
    return np.stack([(own if len(own) else bank.features).mean(0) for own in rows])


def _moved(head: Head, delta: np.ndarray) -> Head:
    return {"kernel": head["kernel"], "bias": head["bias"] - delta @ head["kernel"]}
