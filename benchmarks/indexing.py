"""Times the first and later loads of a data set of DomainNet's size, and their peak memory.

    python benchmarks/indexing.py [--files 600000] [--folder DIR]

The images are distinct 16 px JPEG files, so this measures the cost of each file and not of its pixels.
Each load runs in a fresh process, and its time includes starting Python. Needs about 4 kB of disk a file.
"""

import argparse
import io
import json
import os
import pathlib
import resource
import subprocess
import sys
import tempfile
import time

from PIL import Image

from dgjax.data import load_data
from dgjax.runtime.console import progress, table

DOMAINS = 6
CLASSES = 345


def jpeg(shade: int) -> bytes:
    buffer = io.BytesIO()
    Image.new("RGB", (16, 16), (shade, 90, 160)).save(buffer, "JPEG")
    return buffer.getvalue()


def write_data(root: pathlib.Path, files: int) -> pathlib.Path:
    """Writes class folders, a list for each domain and one table, and returns one of the images."""
    content = jpeg(0)
    lines: list[list[str]] = [[] for _ in range(DOMAINS)]
    for i in progress(range(files), desc="Writing files"):
        domain = i % DOMAINS
        label = i // DOMAINS % CLASSES
        name = f"domain_{domain}/class_{label:03d}/domain_{domain}_{label:03d}_{i:06d}.jpg"
        file = root / "images" / name
        if i < DOMAINS * CLASSES:
            file.parent.mkdir(parents=True)
        file.write_bytes(content + str(i).encode())
        lines[domain].append(f"{name} {label}\n")
    (root / "lists").mkdir()
    for domain, own in enumerate(lines):
        (root / "lists" / f"domain_{domain}.txt").write_text("".join(own))
    rows = (
        f"{line.split()[0]},{line.split('/')[1]},domain_{k}\n" for k, own in enumerate(lines) for line in own
    )
    (root / "lists.table").write_text("path,label,domain\n" + "".join(rows))
    return file


def load_here(root: str, lists: str) -> None:
    data = load_data(root, lists=lists, target="domain_0")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    images = sum(data.record["counts"].values())
    print(json.dumps({"images": images, "peak": peak, "cpu": time.process_time(), **data.record}))


def measure(title: str, root: pathlib.Path, lists: str = "") -> list[str]:
    command = [sys.executable, __file__, "--load", str(root / "images"), lists]
    start = time.perf_counter()
    result = json.loads(
        subprocess.check_output(command, env=os.environ | {"DGJAX_CACHE": str(root / "cache")})
    )
    figures = [f"{time.perf_counter() - start:.1f}", f"{result['cpu']:.1f}", f"{result['peak'] / 1e6:.0f}"]
    return [title, f"{result['images']:,}", *figures, result["fingerprint"]]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--files", type=int, default=600_000)
    parser.add_argument(
        "--folder", help="where to write the files for the while; by default the temporary folder"
    )
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.load:
        return load_here(*args.load)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        root = pathlib.Path(folder)
        image = write_data(root, args.files)
        rows = [measure("first load", root), measure("unchanged", root)]
        rows.append(measure("unchanged, through lists", root, str(root / "lists")))
        rows.append(measure("unchanged, through a CSV", root, str(root / "lists.table")))
        image.write_bytes(jpeg(255))
        rows.append(measure("one file changed", root))
    print(table([["", "images", "seconds", "CPU seconds", "peak MB", "fingerprint"], *rows]))


if __name__ == "__main__":
    main()
