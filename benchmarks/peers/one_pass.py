"""The limit: one forward and backward pass over a round's images. Usage: one_pass.py DATA w1"""

import sys

import task
from torch.nn import functional

ROWS_AT_ONCE = 1000  # faster than all 6,000, which overflow the cache

data, name = sys.argv[1:3]
work = task.WORKLOADS[name]
model = task.make_model(name)
x, y = task.shard(data, 0, work.clients // work.cohort)
task.mark("round")
for _ in range(work.rounds):
    for xb, yb in zip(x.split(ROWS_AT_ONCE), y.split(ROWS_AT_ONCE), strict=True):
        functional.cross_entropy(model(xb), yb).backward()
    task.mark("round")
