"""Federate your own PyTorch module over your own datasets: python examples/own_module.py"""

import torch
from sklearn.datasets import load_digits

import potluck

x, y = map(torch.tensor, load_digits(return_X_y=True))
sites = [torch.utils.data.TensorDataset(x[n::4].float() / 16, y[n::4]) for n in range(4)]
model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
result = potluck.run(model, sites, rounds=10, optimizer=lambda p: torch.optim.Adam(p, lr=0.01))
print(result.metrics)
