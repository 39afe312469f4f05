import dataclasses
import json
import pathlib
import shutil

import jax.numpy as jnp
import pytest

import dgjax
from dgjax.algorithms import DISPEL, ERM
from dgjax.algorithms.core import cost
from dgjax.errors import StorageError, TrainingError, WeightsError
from dgjax.training import forecast
from dgjax.training.keys.graph import stage_of
from tests.support import QUICK, assert_identical, differ, python, write_folder

BASE = ERM(**QUICK | dict(augmentation="domainbed"))
MASK = DISPEL(base=BASE, generator="tiny", steps=4, batch_size=8)


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    dgjax.fit(MASK, data, workdir)
    return workdir


def trained(workdir):
    return sorted(marker.parent.name.split("-")[0] for marker in workdir.glob("stages/*/done.json"))


def files(folder):
    return {path: path.stat().st_mtime_ns for path in pathlib.Path(folder).rglob("*") if path.is_file()}


def test_replacing_the_target_changes_no_weight(folder, data, finished, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    shutil.rmtree(moved / "d")
    write_folder(moved, domains="d", per_class=7, seed=1)
    (moved / "d" / "bars").rename(moved / "d" / "a_new_class")
    other = dgjax.load_data(moved, target="d", image_size=12, class_map="a_new_class=a_new_class")
    assert other.target.fingerprint != data.target.fingerprint
    assert_identical(dgjax.fit(MASK, other, tmp_path), dgjax.fit(MASK, data, finished))
    assert stage_of(MASK, other, finished).finished


def test_tau_retrains_no_base_but_the_bases_rate_does(data, finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    before = files(stage_of(BASE, data, tmp_path).folder)
    dgjax.fit(dataclasses.replace(MASK, tau=0.5), data, tmp_path)
    assert trained(tmp_path) == ["dispel", "dispel", "erm"]
    assert files(stage_of(BASE, data, tmp_path).folder) == before
    dgjax.fit(dataclasses.replace(MASK, base=dataclasses.replace(BASE, lr=0.01)), data, tmp_path)
    assert trained(tmp_path) == ["dispel"] * 3 + ["erm"] * 2


def test_keys_follow_what_decides_the_weights(folder, data, tmp_path, monkeypatch):
    def key(algorithm=MASK, **options):
        return stage_of(
            algorithm, dgjax.load_data(folder, **dict(target="d", image_size=12) | options), "x"
        ).key

    keys = [
        key(),
        key(seed=1),
        key(image_size=16),
        key(resize="crop"),
        key(protocol="deepdg"),
        key(sources="a,b"),
    ]
    monkeypatch.setattr(ERM, "revision", 99)
    assert len({*keys, key()}) == 7
    for name, content in dict(here=b"1", there=b"1", other=b"2").items():
        (tmp_path / name).write_bytes(content)
    here, there, other = (
        key(dataclasses.replace(MASK, base=ERM(**QUICK, weights=tmp_path / n)))
        for n in ("here", "there", "other")
    )
    assert here == there != other


def test_frozen_weights_and_statistics_survive_weight_decay(data, tmp_path):
    settings = QUICK | dict(
        backbone="small", frozen_blocks=2, batch_norm="train", weight_decay=0.5, selection="last"
    )
    algorithm = ERM(**settings | dict(steps=3))
    short, long = (dgjax.fit(each, data, tmp_path) for each in (ERM(**settings | dict(steps=1)), algorithm))
    blocks = dgjax.nets.backbones.get_backbone("small").blocks
    for tree in ("params", "stats"):
        first, second = getattr(short, tree)["encoder"], getattr(long, tree)["encoder"]
        assert [block for block in blocks[:-1] if differ(first[block], second[block])] == list(blocks[2:-1])


def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_scale(data, finished):
    model = dgjax.fit(BASE, data, finished)
    stats, params = (tree["encoder"]["network"]["module"]["norm"] for tree in (model.stats, model.params))
    assert (stats["mean"] == 0).all() and (stats["var"] == 1).all() and (params["scale"] != 1).any()


def test_the_earliest_best_step_is_kept_and_not_the_last(data, tmp_path):
    class Spoiled(ERM):
        def update(self, task, state, batch, now, lr):
            state, metrics = super().update(task, state, batch, now, lr)
            head = {name: jnp.where(now.step == 59, -x, x) for name, x in state.params["head"].items()}
            return state._replace(params=state.params | {"head": head}), metrics

    model = dgjax.fit(Spoiled(**QUICK | dict(steps=60)), data, tmp_path)
    rows = [
        json.loads(line) for line in next(tmp_path.glob("stages/*/metrics.jsonl")).read_text().splitlines()
    ]
    curve = {row["step"]: row["validation/accuracy"] for row in rows if "validation/accuracy" in row}
    assert list(curve) == [10, 20, 30, 40, 50, 60] and curve[60] < curve[40] == curve[50]
    assert model.card["selected_step"] == max(curve, key=curve.get)
    assert dgjax.evaluate(model, data.sources.validation)["accuracy"] == pytest.approx(max(curve.values()))


def test_a_saved_model_predicts_the_same_in_a_fresh_process_without_its_run(folder, data, finished, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "runs")
    model = dgjax.fit(MASK, data, workdir)
    dgjax.save(model, tmp_path / "model")
    shutil.rmtree(workdir)
    script = "import dgjax, json, sys, tests.support; model = dgjax.load(sys.argv[1])"
    script += "; print(json.dumps(dgjax.predict(model, sys.argv[2])))"
    guard = "; assert not any(name.startswith('dgjax.algorithms') for name in sys.modules)"
    fresh = python(
        "-c", script + guard, tmp_path / "model", folder / "d", DGJAX_CACHE=str(tmp_path / "empty")
    )
    assert fresh.returncode == 0, fresh.stderr
    assert json.loads(fresh.stdout) == dgjax.predict(model, folder / "d")


def test_divergence_names_its_step_and_keeps_earlier_checkpoints(data, tmp_path):
    class Diverging(ERM):
        def loss(self, net, batch, now):
            loss = super().loss(net, batch, now)
            return loss._replace(value=loss.value * jnp.where(now.step == 3, jnp.nan, 1))

    for _ in range(2):
        with pytest.raises(TrainingError, match="the loss is nan at step 4"):
            dgjax.fit(Diverging(**QUICK), data, tmp_path, checkpoint_seconds=0)
        assert sorted(path.name for path in tmp_path.glob("stages/*/checkpoints/*")) == ["2", "3"]
    assert trained(tmp_path) == []


def test_a_childs_missing_weights_show_before_its_base_trains(folder, tmp_path):
    data = dgjax.load_data(folder, target="d", image_size=32)
    unreachable = dataclasses.replace(
        MASK, generator="resnet18", generator_weights="http://127.0.0.1:9/w.safetensors"
    )
    with pytest.raises(WeightsError):
        dgjax.fit(unreachable, data, tmp_path)
    assert not any(tmp_path.iterdir())


def test_tensorboard_events_hold_the_logged_values(data, finished):
    from tensorboardX.proto.event_pb2 import Event

    folder = stage_of(BASE, data, finished).folder
    content, losses = (folder / "events.out.tfevents.0.dgjax").read_bytes(), {}
    while content:
        length = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        losses.update((event.step, each.simple_value) for each in event.summary.value if each.tag == "loss")
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    assert losses == pytest.approx({row["step"]: row["loss"] for row in rows if "loss" in row})
    assert list(losses) == [1, 10, 20]


def test_saving_loses_nothing_and_loading_trusts_nothing(data, finished, tmp_path):
    base, masked = dgjax.fit(BASE, data, finished), dgjax.fit(MASK, data, finished)
    dgjax.save(base, tmp_path)
    with pytest.raises(StorageError, match="holds another model"):
        dgjax.save(masked, tmp_path)
    assert_identical(dgjax.load(tmp_path), base)
    weights, spec = tmp_path / "weights.safetensors", tmp_path / "spec.json"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(StorageError, match="checksum"):
        dgjax.load(tmp_path)
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"version": 99}))
    with pytest.raises(StorageError, match="format version 99"):
        dgjax.load(tmp_path)


def test_a_long_run_on_a_cpu_says_so_first(data, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "dgjax.training.stages.log.warning", lambda text, *values: warnings.append(text % values)
    )
    monkeypatch.setattr(forecast, "_timing", lambda network, size: forecast.Timing(0.01, 0.0))
    monkeypatch.setattr(cost, "PASSES_PER_UPDATE", 3)
    monkeypatch.setattr("dgjax.training.stages._train", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dgjax.fit(ERM(**QUICK | dict(steps=10**6, eval_every=10**6)), data, tmp_path)
    assert "roughly 8.3 days" in warnings[0] and ":cpu" in warnings[0]  # 3 passes over 24 million images
