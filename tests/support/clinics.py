"""Three made-up clinics of different sizes, whose patients differ in age."""

import csv

import numpy as np

SIZES = {"north": 60, "south": 40, "west": 25}

RECIPE = """\
rounds = 3

[data]
sites = { north = "north.csv", south = "south.csv", west = "west.csv" }

[task]
kind = "classification"
label = "ill"

[model]
name = "mlp"
hidden = [8]

[local]
lr = 0.2
batch_size = 8
"""


def patients(site):
    """A site's rows, as dicts."""
    rng = np.random.default_rng(SIZES[site])
    rows = []
    for _ in range(SIZES[site]):
        age, dose = int(rng.normal(20 + SIZES[site] / 2, 10)), round(rng.normal(2, 1), 2)
        smoker = ("yes", "no")[rng.integers(2)]
        risk = (age - 42) / 8 - 2 * (dose - 2) + (smoker == "yes") - 0.5 + rng.normal()
        rows.append(
            {"age": age, "dose": dose, "smoker": smoker, "ill": "yes" if risk > 0 else "no"}
        )
    return rows


def write_csv(path, rows, header=True):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        if header:
            writer.writeheader()
        writer.writerows(rows)
    return path


def write_clinics(folder):
    """Write each site's file and the recipe, and return the recipe's path."""
    folder.mkdir(parents=True)
    for site in SIZES:
        write_csv(folder / f"{site}.csv", patients(site))
    (folder / "recipe.toml").write_text(RECIPE)
    return folder / "recipe.toml"
