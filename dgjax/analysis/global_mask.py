"""DISPEL's global mask, measured on source images alone, and accuracy against its share (figure 1)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from dgjax.analysis import drawing
from dgjax.analysis.study import Finding, NotApplicableError, Rows, Study
from dgjax.model import Model
from dgjax.model.importance import keep_important, permutation_importance

SHARES = tuple(tenth / 10 for tenth in range(10))
BATCH = 256
SHUFFLES = 20

_permutation_importance = jax.jit(permutation_importance)
_classify = jax.jit(Model.classify)


def importance(study: Study) -> np.ndarray:
    """Each unmasked feature's permutation importance, averaged over batches of source images."""
    study.require_sources(1)
    rows = study.rows(study.sources)
    rng = np.random.default_rng(study.seed)
    known = np.flatnonzero(rows.labels >= 0)
    if len(known) < 2:
        raise NotApplicableError("it needs at least 2 source images of the model's classes")

    def shuffle(number: int) -> jax.Array:
        at = rng.permutation(known)[:BATCH]
        key = jax.random.fold_in(jax.random.key(study.seed), number)
        inputs = {"context": rows.context[at]}
        return _permutation_importance(key, _head(study.model), rows.features[at], rows.labels[at], inputs)

    # DA-ERM's head is not linear, so it runs again for every feature.
    return np.mean([shuffle(number) for number in range(1 if study.model.spec.head.adapts else SHUFFLES)], 0)


def _head(model: Model) -> Model:
    """The model without its backbones, which a compiled function would copy to the device at each call."""
    return Model(model.spec, {k: v for k, v in model.params.items() if k in ("head", "context_head")}, {})


def _keep(study: Study, share: float) -> np.ndarray:
    return np.asarray(keep_important(jnp.asarray(study.once(importance)), share))


def matching(study: Study) -> np.ndarray:
    """The global mask that removes as much as the model's own masks do on the sources."""
    study.require_sources(1)
    return _keep(study, 1 - float(study.rows(study.sources).mask.mean()))


def masked_share(study: Study) -> Finding:
    keeps = [_keep(study, share) for share in SHARES]
    domains = {name: _curve(study.model, study.rows([name]), keeps) for name in study.samples}
    curve = np.mean([domains[name]["accuracy"] for name in study.shown], 0)
    points = ", ".join(f"{curve[i]:.1%} with {SHARES[i]:.0%}" for i in (0, 5, 9))
    summary = f"accuracy on {drawing.listed(study.shown)}: {points} masked"
    numbers = {"shares": list(SHARES), "ranked_on": study.sources, "domains": domains}
    title = "Accuracy under a global mask, with features ranked on the sources"
    return Finding(title, _draw(study, domains), numbers, list(study.samples), summary)


def _curve(model: Model, rows: Rows, keeps: list[np.ndarray]) -> dict[str, Any]:
    def accuracy(logits: Any) -> float:
        return float(np.mean(np.argmax(logits, -1) == rows.labels))

    logits = (_classify(_head(model), rows.features * keep, {"context": rows.context}) for keep in keeps)
    own = {"share": 1 - float(rows.mask.mean()), "accuracy": accuracy(rows.logits)}
    return {"accuracy": list(map(accuracy, logits)), "own_mask": own if model.spec.masks else None}


def _draw(study: Study, domains: dict[str, dict[str, Any]]) -> Figure:
    figure = drawing.canvas(7.5, 3.4)
    axes = figure.subplots()
    named = [*study.targets, *study.sources][:12]
    colours = drawing.colours(named)
    legend = []
    for name, curve in domains.items():
        style: dict[str, Any] = dict(lw=2.2, marker=".") if name in study.targets else dict(lw=1, ls="--")
        colour = colours.get(name, drawing.GREY)
        (line,) = axes.plot(100 * np.array(SHARES), 100 * np.array(curve["accuracy"]), color=colour, **style)
        if name in named:
            legend.append((line, f"{drawing.short(name)} ({study.role(name)})"))
        own = curve["own_mask"]
        if own:
            axes.plot(100 * own["share"], 100 * own["accuracy"], "*", color=colour, ms=11)
    if study.model.spec.masks:
        legend.append((axes.plot([], [], "k*", ms=9)[0], "the model's own mask"))
    axes.set(xlabel="features masked, least important first (%)", ylabel="accuracy (%)")
    axes.grid()
    axes.legend(*zip(*legend, strict=True), loc="upper left", bbox_to_anchor=(1, 1))
    return figure
