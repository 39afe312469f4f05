"""Kills DISPEL runs, LRDG runs and sweeps at random moments. They must end as if nothing had happened.

    python -m tests.resilience.kills --kills=50

Every step is saved, so that most kills land in the middle of a save.
"""

import argparse
import collections
import contextlib
import io
import itertools
import json
import os
import pathlib
import random
import shutil
import signal
import tempfile
import time

from dgjax import load
from dgjax.main import main
from dgjax.model.saving import fingerprint
from tests.scale.processes import CONFIG, Process, assert_same_run, train
from tests.scale.tiny import STEPS
from tests.support import write_folder

STAGES = {"dispel": 2, "lrdg": 3, "sweep": 4}


def run(name, data, workdir, *flags):
    """A sweep is DISPEL on two seeds and two targets. It gives its figures and weights."""
    if name != "sweep":
        return train(name, data, workdir, *flags)
    argv = [f"--config={CONFIG}:dispel", f"--config.data.root={data}", f"--workdir={workdir}", "--seeds=0,1"]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["sweep", *argv, "--json", *flags]) == 0
    fields = ("algorithm", "target", "mean", "stderr", "seeds", "difference", "missing", "failed")
    models = {path.parent.name: load(path) for path in workdir.glob("stages/*/model")}
    return {
        "report": [[entry[field] for field in fields] for entry in json.loads(out.getvalue())["report"]],
        "models": {stage: fingerprint(model) for stage, model in models.items()},
    }


def where(workdir):
    """The steps saved so far over all stages, and the stage that is under way."""
    steps, current = 0, "between stages"
    for stage in workdir.glob("stages/*"):
        if (stage / "done.json").exists():
            steps += STEPS
        else:
            saved = (int(path.name) for path in stage.glob("checkpoints/*") if path.name.isdigit())
            steps, current = steps + max(saved, default=0), stage.name.rsplit("-", 1)[0]
    return steps, current


def saved_steps(workdir):
    try:
        return where(workdir)[0]
    except FileNotFoundError:  # a finishing stage is deleting its checkpoints
        return 0


def killed_run(name, data, root, kills, rng):
    """Runs one command until it finishes, killing it up to `kills` times. Says where each kill landed."""
    workdir, landed = root / "runs", []
    command = (run, name, data, workdir, "--checkpoint-seconds=0")
    caches = {"DGJAX_CACHE": str(root / "cache")}  # so that kills also hit the index and the features
    for mark in sorted(rng.randrange(STAGES[name] * STEPS + 1) for _ in range(kills)):
        victim, before = Process(*command, **caches), saved_steps(workdir)
        # A mark that has been passed already stands for a kill while starting, compiling or restoring.
        victim.until(lambda mark=mark: saved_steps(workdir) >= mark)
        time.sleep(rng.uniform(0, 2 if before >= mark else 0.2))
        victim.kill()
        assert saved_steps(workdir) >= before, "saved work was lost"
        if victim.process.exitcode != -signal.SIGKILL:
            return victim.result(), landed
        landed.append(where(workdir)[1] + (" of a sweep" if name == "sweep" else ""))
    return Process(*command, **caches).result(), landed


def check(data, root, kills, per_run, seed, names=tuple(STAGES)):
    """Returns how many kills landed in each stage."""
    rng, landed = random.Random(seed), collections.Counter()
    plain = {name: Process(run, name, data, root / "plain" / name).result() for name in names}
    for number, name in enumerate(itertools.cycle(names)):
        result, hits = killed_run(name, data, root / str(number), per_run, rng)
        if name == "sweep":
            assert result == plain[name]
        else:
            assert_same_run(plain[name], result)
        left = [path for path in (root / str(number)).glob("runs/stages/*/*") if path.name == "checkpoints"]
        assert not left, left
        landed.update(hits)
        shutil.rmtree(root / str(number))
        if landed.total() >= kills:
            return landed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.update(NO_GCE_CHECK="true", XLA_FLAGS="--xla_backend_optimization_level=0")  # as in the tests
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DGJAX_CACHE"], root = f"{scratch}/cache", pathlib.Path(scratch)
        landed = check(write_folder(root / "toy"), root, args.kills, per_run=14, seed=args.seed)
    print(f"Bit-identical after {landed.total()} kills: {dict(landed)}")
