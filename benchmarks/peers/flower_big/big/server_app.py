"""Flower server for W3: a state of `tensors` arrays of a million fp32 values each."""

import time

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

app = ServerApp()


def mark_round(number, arrays):
    print(f"MARK round {time.time():.4f} {number}", flush=True)


@app.main()
def main(grid: Grid, context: Context) -> None:
    rng, rounds = np.random.default_rng(0), context.run_config["rounds"]
    # Random values: Flower stores chunks by their hash, so equal chunks would travel once.
    state = ArrayRecord(
        [rng.random(1_000_000, np.float32) for _ in range(context.run_config["tensors"])]
    )
    while len(list(grid.get_node_ids())) < 4:
        time.sleep(0.2)
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=4, min_available_nodes=4)
    result = strategy.start(grid, state, num_rounds=rounds, evaluate_fn=mark_round)
    print("mean change", (result.arrays["0"].numpy() - state["0"].numpy()).mean(), flush=True)
