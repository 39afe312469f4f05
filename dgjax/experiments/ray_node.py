"""Starts Ray so that it contacts nothing but its own nodes. Nothing here needs JAX.

    python -m dgjax.experiments.ray_node --head --port=6379 --block
    python -m dgjax.experiments.ray_node --address=HEAD:6379 --block

As a program this is `ray start`, and takes its options.
"""

import argparse
import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from dgjax.errors import ConfigError

# Unless it is 0, each of Ray's processes finds its own IP by opening a socket to a public DNS server.
MANY_MACHINES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the current folder
}
OBJECT_STORE = 80 * 2**20  # bytes, near the least that Ray takes. Only names and settings pass through it.


@contextlib.contextmanager
def _private(own_address: str | None = None) -> Iterator[None]:
    """Turns off what Ray has no switch for. If a later Ray renames one of these, it does not start.

    Even with no dashboard and no usage reports, the dashboard's process starts, and asks three clouds'
    metadata servers where it is. A machine with /dev/accel0 asks Google's for its labels. A head opens a
    client server on port 10001, where two jobs on one machine would collide.
    """
    with (
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
        mock.patch("ray._private.node.Node.start_ray_client_server"),
        mock.patch("ray._private.accelerators.tpu._get_tpu_metadata", return_value=None),
        mock.patch("ray._private.services.node_ip_address_from_perspective", return_value=own_address),
    ):
        yield


def check_installed() -> None:
    if importlib.util.find_spec("ray") is None:
        raise ConfigError('--ray needs Ray. In dgjax\'s folder, run: pip install ".[ray]"')


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Joins a cluster from one of its nodes, or with no address starts a Ray on loopback for the while.

    Starting Ray forks, so it must come before JAX starts its threads.
    """
    check_installed()
    switches = SWITCHES | {MANY_MACHINES: "0"}
    if address is None:  # other users of this machine can reach its loopback too
        switches |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    elif address != "auto":
        _check_reachable(address)
    # Ray prints its notices to stdout, which is for results.
    with mock.patch.dict(os.environ, switches), contextlib.redirect_stdout(sys.stderr):
        import ray

        earlier_handler = signal.getsignal(signal.SIGTERM)
        where = {"address": address} if address else _this_machine()
        try:
            with _private("127.0.0.1"):
                ray.init(**where, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            advice = " Run the sweep on one of the cluster's nodes." if address else ""
            raise ConfigError(f"Cannot start on Ray: {str(error).rstrip('.')}.{advice}") from error
        try:
            with _sigterm_as_interrupt():
                yield
        finally:
            ray.shutdown()
            signal.signal(signal.SIGTERM, earlier_handler)


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Ray's own handler exits with 15 and says nothing, and `ray.wait` raises an interrupt anew."""
    received = signal.SIGINT.value

    def handler(number: int, frame: object) -> None:
        nonlocal received
        received = number
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handler)
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.number = received  # type: ignore[attr-defined]
        raise


def _this_machine() -> dict[str, Any]:
    import joblib

    has_accelerators = importlib.util.find_spec("jax_plugins") and os.environ.get("JAX_PLATFORMS") != "cpu"
    return {
        "address": "local",
        "num_cpus": joblib.cpu_count(),  # those that this process may use
        "num_gpus": None if has_accelerators else 0,
        "object_store_memory": OBJECT_STORE,
        "include_dashboard": False,
    }


def _check_reachable(address: str) -> None:
    """Ray itself keeps trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ConfigError(f"--ray takes the HOST:PORT of a cluster's head, or auto, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError as error:
        raise ConfigError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. "
            "Start one, or give --ray with no address to use this machine."
        ) from error


def _own_address(head: str | None) -> str:
    if head is None:
        return socket.gethostbyname(socket.gethostname())
    with socket.socket(type=socket.SOCK_DGRAM) as route:  # connecting it sends nothing
        route.connect((head.rpartition(":")[0], 1))
        return route.getsockname()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.allow_abbrev = False
    parser.add_argument("--node-ip-address", help="default: the one that faces the head, or this host's")
    parser.add_argument("--address", metavar="HOST:PORT", help="the head to join")
    args, others = parser.parse_known_args()
    own_address = args.node_ip_address or _own_address(args.address)
    os.environ.update(SWITCHES | {MANY_MACHINES: "1"})
    from ray.scripts.scripts import start

    os.environ[MANY_MACHINES] = "0"  # for the processes that it starts, which are told their address
    defaults = [f"--node-ip-address={own_address}", f"--object-store-memory={OBJECT_STORE}"]
    if args.address:
        defaults.append(f"--address={args.address}")
    with _private(own_address):
        start([*defaults, *others])


if __name__ == "__main__":
    main()
