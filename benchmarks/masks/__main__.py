"""python -m benchmarks.masks PACS [--workdir=runs]"""

import argparse
import pathlib

from benchmarks.masks.study import Study
from benchmarks.masks.table import RECORDS
from dgjax.console import show_logs

parser = argparse.ArgumentParser(description="Compares objectives for DISPEL's mask with a refitted head.")
parser.add_argument("root", help="the folder of PACS")
parser.add_argument("--workdir", default="runs", help="where the ERM bases are, or will be trained")
parser.add_argument("--records", type=pathlib.Path, default=RECORDS, help="those already there are kept")
args = parser.parse_args()
show_logs()
Study("configs/dispel_pacs.py:cpu", {"data.root": args.root}, args.workdir, args.records).run(seeds=(0, 1, 2))
