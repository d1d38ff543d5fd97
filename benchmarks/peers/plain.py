"""Sequential FedAvg with no framework. Usage: plain.py DATA w1|w2|w4"""

import random
import sys

import task
import torch

data, name = sys.argv[1:3]
work = task.WORKLOADS[name]
model = task.make_model(name)
live = model.state_dict()
rng = random.Random(0)
task.load(data, "train")
task.mark("round")
for _ in range(work.rounds):
    start = {k: v.clone() for k, v in live.items()}
    total = {k: torch.zeros_like(v) for k, v in live.items()}
    for client in rng.sample(range(work.clients), work.cohort):
        model.load_state_dict(start)
        task.train(model, *task.shard(data, client, work.clients), work.batch)
        for k, v in live.items():
            total[k] += v
    model.load_state_dict({k: v / work.cohort for k, v in total.items()})
    task.mark("round")
task.mark("accuracy", task.accuracy(model, data))
