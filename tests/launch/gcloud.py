"""A stand-in for `gcloud compute tpus tpu-vm`. Each worker is a folder, in which bash runs the commands.

It accepts only flags from Google's reference. In $CLOUD, the files `no-capacity` and `offline` each make
one call fail, and `no-ssh` every connection.
A job pre-empts its slice by writing to `state`, and begins maintenance by making
`maintenance`, which lasts for one `list` for each of its bytes.
"""

import argparse
import json
import os
import pathlib
import shutil
import subprocess
import sys

CLOUD = pathlib.Path(os.environ["CLOUD"])
STATE, WORKERS = CLOUD / "state", [CLOUD / "slice" / str(index) for index in range(2)]
MAINTENANCE = CLOUD / "maintenance"


def parse():
    assert sys.argv[1:4] == ["compute", "tpus", "tpu-vm"]
    verbs = (parser := argparse.ArgumentParser()).add_subparsers(dest="verb", required=True)
    grammar = {
        "list": "--format",
        "create": "name --accelerator-type --version --service-account",
        "delete": "name",
        "scp": "source destination --worker",
        "ssh": "name --worker --ssh-flag --command",
    }
    for verb, words in grammar.items():
        each = verbs.add_parser(verb, allow_abbrev=False)
        each.add_argument("--zone", required=True)
        each.add_argument("--quiet", action="store_true")
        for word in ("--project", *words.split()):
            each.add_argument(word)
    verbs.choices["create"].add_argument("--spot", action="store_true")
    return parser.parse_args(sys.argv[4:])


def fails_once(reason):
    if (CLOUD / reason).exists():
        (CLOUD / reason).unlink()
        sys.exit(f"ERROR: {reason}")


def main(args):
    with (CLOUD / "calls").open("a") as calls:
        print(json.dumps(sys.argv[4:]), file=calls)
    state = STATE.read_text().strip() if STATE.exists() else None
    if args.verb == "list":
        fails_once("offline")
        nodes = {"toy-of-a-colleague": "PREEMPTED"} | ({"toy": state} if state else {})
        left = MAINTENANCE.read_text() if MAINTENANCE.exists() else ""
        MAINTENANCE.write_text(left[1:])
        health = "UNHEALTHY_MAINTENANCE" if left else "HEALTHY"
        folder = "projects/p/locations/z/nodes"
        print(json.dumps([dict(name=f"{folder}/{n}", state=s, health=health) for n, s in nodes.items()]))
    elif args.verb == "create":
        fails_once("no-capacity")
        for home in WORKERS:
            home.mkdir(parents=True)
        STATE.write_text("READY")
    elif args.verb == "delete":
        assert args.quiet, "gcloud would ask for confirmation"
        STATE.unlink()
        shutil.rmtree(CLOUD / "slice")
    elif state != "READY":
        sys.exit(f"ERROR: the slice is {state}")
    elif (CLOUD / "no-ssh").exists():
        sys.exit(255)
    else:
        homes = WORKERS if args.worker == "all" else WORKERS[:1]
        if args.verb == "scp":
            assert args.destination == "toy:"
            for home in homes:
                shutil.copy(args.source, home)
        else:
            shells = [subprocess.Popen(["bash", "-c", args.command], cwd=home) for home in homes]
            sys.exit(next(filter(None, [shell.wait() for shell in shells]), 0))


if __name__ == "__main__":
    main(parse())
