"""Flower server for W1 and W2."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from bench import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    name = context.run_config["workload"]
    work = task.WORKLOADS[name]
    model = task.make_model(name)
    strategy = FedAvg(
        fraction_train=work.cohort / work.clients,
        fraction_evaluate=0.0,
        min_train_nodes=work.cohort,
        min_available_nodes=work.clients,
    )
    result = strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=work.rounds,
        evaluate_fn=lambda *_: task.mark("round"),
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    task.mark("accuracy", task.accuracy(model, context.run_config["data"]))
