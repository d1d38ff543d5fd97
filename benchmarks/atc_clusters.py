"""Show what decides the clusters of ATC's first stage, and how often they are the data sets.

    python benchmarks/atc_clusters.py FOLDER [--seeds 0 1 2]

FOLDER holds the data that recipes/atc_clusters.toml names. Each line is one round of Assign. It
gives the token embeddings' share of an update's squared length, and the mean cosine between sites
with different data: over the whole update, and without the tensors that have a row for each token.
It then says whether the clusters are the data sets, both as ATC finds them and from the encoder's
token embeddings alone, after the sites' mean update has been subtracted.
"""

import argparse
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from unittest import mock

import potluck
from potluck.strategies.atc.clustering import CosineDistances, mean_model

RECIPE = Path(__file__).parent / "recipes" / "atc_clusters.toml"
ROUNDS = 2
VOCABULARY = 30522
EMBEDDINGS = "encoder.embeddings.word_embeddings.weight"


class AssignIsOver(BaseException):
    """Ends a run before its second stage."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        for updates in assign_updates(options.folder.resolve(), seed):
            describe(updates)


def assign_updates(folder: Path, seed: int) -> list[dict]:
    """Return the sites' updates in each round of Assign."""
    rounds, between = [], CosineDistances.between

    def recorded(updates):
        rounds.append({site: update.parameters for site, update in updates.items()})
        if len(rounds) == ROUNDS:
            raise AssignIsOver
        return between(updates)

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(CosineDistances, "between", recorded),
        suppress(AssignIsOver),
    ):
        potluck.run(RECIPE, out=out, workers=1, threads=1, seed=seed, data={"root": folder})
    return rounds


def describe(updates: dict) -> None:
    first, mean = next(iter(updates.values())), mean_model(updates)
    task = "denoising" if any(name.startswith("decoder.") for name in first) else "masked-lm"
    share = fmean(
        float(update[EMBEDDINGS].square().sum() / sum(t.square().sum() for t in update.values()))
        for update in updates.values()
    )
    small = {name for name, tensor in first.items() if len(tensor) != VOCABULARY}
    whole = CosineDistances.between(updates)
    rest = CosineDistances.between({site: update.only(small) for site, update in updates.items()})
    centred = CosineDistances.between(
        {site: (update - mean).only({EMBEDDINGS}) for site, update in updates.items()}
    )
    print(
        f"{task}: embeddings {share:.0%}; cosine {unrelated_cosine(whole):.2f}, without them "
        f"{unrelated_cosine(rest):.2f}; found {finds_data_sets(whole)}, centred "
        f"{finds_data_sets(centred)}; {whole.clusters(4)}",
        flush=True,
    )


def data_set(site: str) -> str:
    return site.rpartition("-")[0]


def unrelated_cosine(distances: CosineDistances) -> float:
    return fmean(
        1 - distance
        for site in distances.sites
        for peer, distance in distances.ranking(site).items()
        if data_set(peer) != data_set(site)
    )


def finds_data_sets(distances: CosineDistances) -> bool:
    return all(len(set(map(data_set, cluster))) == 1 for cluster in distances.clusters(4))


if __name__ == "__main__":
    main()
