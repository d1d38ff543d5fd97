"""How well do the two segmentation examples do on cases that had no say in their settings?

Usage: python benchmarks/segmentation.py hippocampus|chase-db1 FOLDER OUT [--test] [--baselines]
                                         [--set KEY=VALUE]...

FOLDER is the data that the recipe of that name in examples/ describes. The test cases are a random
fifth of the hippocampus volumes, or both eyes of the last four children of CHASE_DB1.

Without --test, those cases are not read, and the run is scored on validation cases. Use that to
choose settings. With --test, all other cases train, and the last model is scored on the test cases.
A run that was interrupted goes on from OUT.
"""

import argparse
import csv
import time
import tomllib
from pathlib import Path

import numpy as np

import potluck
from potluck.engine.recipes.reading import overlay, parse_assignments

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
FIRST_TEST_CHILD = 11


def write_tables(name, folder, out):
    """Write train.csv and test.csv into `out`, with the paths of each case's image and mask."""
    cases = potluck.read_table(folder).to_pylist()
    cases = sorted((case["image"]["path"], case["mask"]["path"]) for case in cases)
    if name == "hippocampus":
        people = np.random.default_rng(0).permutation(len(cases)).argsort()
        is_test = people < len(cases) // 5
    else:
        people = np.array([int(Path(image).stem[-3:-1]) for image, _ in cases])
        is_test = people >= FIRST_TEST_CHILD
    for part, chosen in (("train", ~is_test), ("test", is_test)):
        with (out / f"{part}.csv").open("w", newline="") as file:
            rows = ([*cases[row], people[row]] for row in np.flatnonzero(chosen))
            csv.writer(file).writerows([["image", "mask", "person"], *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["hippocampus", "chase-db1"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--baselines", action="store_true")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    folder, out = options.folder.resolve(), options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    write_tables(options.name, folder, out)

    recipe = tomllib.loads((EXAMPLES / f"{options.name}.toml").read_text("utf-8"))
    recipe["data"].pop("name_pattern", None)
    data = {"root": out, "path": "train.csv", "image_folder": str(folder), "group": "person"}
    if options.test:
        data |= {"test": "test.csv", "validation": 0}
    recipe = overlay(recipe, {"threads": 1, "data": data, "evaluate": {"rounds": []}})
    recipe = overlay(recipe, parse_assignments(options.set))
    summary = potluck.run(recipe, out=out / "run", workers=1, baselines=options.baselines).summary

    print(f"On {summary['evaluated']['rows']} {summary['split']} cases:")
    for model, metrics in {"federated": summary["metrics"], **summary.get("baselines", {})}.items():
        print(model, *(f"{name} {value:.4f}" for name, value in metrics.items()), sep="  ")
    print("95% interval of the federated Dice:", summary.get("intervals", {}).get("dice"))
    print(f"This process took {time.process_time():.0f} CPU seconds.")


if __name__ == "__main__":
    main()
