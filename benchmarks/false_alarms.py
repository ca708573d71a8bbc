"""How often the checks fail right code: implementations that were written without a look at the tolerance.

Each runs on five seeds in three dtypes. The seeds take turns on 2, 3 and 4 ranks, and the cases of 200
tokens or more run on the first seed alone. Results go to a CSV as they come, from which a run resumes.
"""

import argparse
import csv
import sys
from fnmatch import fnmatch
from functools import partial
from itertools import product
from pathlib import Path

import pandas as pd

import spkit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from zoo.blind_attention import FUNCTIONS
from zoo.blind_modules import MODULES

DTYPES = ("float32", "float16", "bfloat16")
RANKS_BY_SEED = (2, 3, 2, 4, 2)
CPU_ONLY = ("flash_ring_aten",)  # it calls the CPU's kernel
COLUMNS = ("name", "seed", "dtype", "cases", "false_alarms", "past_tolerance", "worst_excess", "worst_case")


def checks(seed, device):
    is_tried = None if seed == 0 else lambda case: case.seq_len < 200
    for name, (fn, settings) in FUNCTIONS.items():
        if device == "cpu" or name not in CPU_ONLY:
            yield name, partial(spkit.check, fn, where=is_tried, **settings)
    for name, (module, parallelize, inputs, settings) in MODULES.items():
        yield name, partial(spkit.check_module, module, parallelize, inputs, **settings)


def row_of(verdict):
    judged = verdict.cases.dropna(subset="excess")
    worst = judged.loc[judged.excess.idxmax()]
    past_tolerance = (judged.status == "ok") & (judged.excess > 1)
    return len(judged), len(verdict.failures), past_tolerance.sum(), f"{worst.excess:.3f}", worst.input


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="by default runs/false_alarms_DEVICE.csv")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(len(RANKS_BY_SEED)))
    parser.add_argument("--only", default="*", help="a pattern of names")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    arguments.out = arguments.out or Path(f"runs/false_alarms_{arguments.device}.csv")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with open(arguments.out, "a+", buffering=1) as file:
        file.seek(0)
        done = {tuple(row[:3]) for row in csv.reader(file)}
        for seed in arguments.seeds:
            with spkit.Ranks(RANKS_BY_SEED[seed], arguments.device) as ranks:
                for dtype, (name, check) in product(DTYPES, checks(seed, ranks.device)):  # to use right answers again
                    if fnmatch(name, arguments.only) and (name, str(seed), dtype) not in done:
                        verdict = check(ranks, dtype=dtype, seed=seed)
                        csv.writer(file).writerow((name, seed, dtype, *row_of(verdict)))
                        if not verdict:
                            print(f"{name}, seed {seed}: {verdict}", flush=True)
    table = pd.read_csv(arguments.out, names=COLUMNS)
    totals = dict.fromkeys(("cases", "false_alarms", "past_tolerance"), "sum") | {"worst_excess": "max"}
    print(table.assign(is_module=table.name.isin(MODULES)).groupby(["is_module", "dtype"]).agg(totals))
    return int(table.false_alarms.any())


if __name__ == "__main__":
    sys.exit(main())
