"""Flower client for W3: add a constant. NumPy only, so no message pays for importing torch."""

from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    step = 1 + context.node_config["partition-id"]  # equal replies would be deduplicated by hash
    arrays = ArrayRecord({k: Array(v.numpy() + step) for k, v in message.content["arrays"].items()})
    reply = {"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)
