"""Flower client for W1 and W2."""

import functools

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from bench import task

app = ClientApp()
cached_model = functools.cache(task.make_model)  # one model per worker, not per message


@app.train()
def train(message: Message, context: Context) -> Message:
    name = context.run_config["workload"]
    work = task.WORKLOADS[name]
    model = cached_model(name)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    x, y = task.shard(context.run_config["data"], context.node_config["partition-id"], work.clients)
    task.train(model, x, y, work.batch)
    reply = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": len(y)}),
    }
    return Message(RecordDict(reply), reply_to=message)
