"""FedAvg in pfl. Usage: pfl_run.py DATA w1|w2|w4 (see also pfl_two_workers.sh)"""

import os
import sys

import numpy as np
import task
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.selector import get_default_framework_module as get_ops
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel


class RoundClock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        if leader:
            task.mark("round")
        return False, Metrics()


data, name = sys.argv[1:3]
work = task.WORKLOADS[name]
np.random.seed(0)
net = task.make_model(name)
net.loss = lambda x, y: torch.nn.functional.cross_entropy(net(x), y)
net.metrics = lambda x, y: {}  # pfl always evaluates the clients of round 1; make that free
model = PyTorchModel(
    net,
    local_optimizer_create=torch.optim.SGD,
    central_optimizer=torch.optim.SGD(net.parameters(), lr=1.0),
)
leader = get_ops().distributed.global_rank == 0
shards = {i: list(task.shard(data, i, work.clients)) for i in range(work.clients)}
# 'random' samples with replacement, which would leave some of W2's sites out of a round.
users = FederatedDataset.from_slices(shards, get_user_sampler("minimize_reuse", list(shards)))
if leader:
    task.mark("round")
FederatedAveraging().run(
    algorithm_params=NNAlgorithmParams(
        central_num_iterations=work.rounds,
        evaluation_frequency=work.rounds + 1,
        train_cohort_size=work.cohort,
        val_cohort_size=0,
    ),
    backend=SimulatedBackend(training_data=users, val_data=None),
    model=model,
    model_train_params=NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=task.LR, local_batch_size=work.batch
    ),
    model_eval_params=NNEvalHyperParams(local_batch_size=None),
    callbacks=[RoundClock()],
    send_metrics_to_platform=False,
)
if leader:
    task.mark("accuracy", task.accuracy(net, data))
if torch.distributed.is_initialized():
    torch.distributed.barrier()
os._exit(0)  # the threads of pfl's process group now and then abort an ordinary exit
