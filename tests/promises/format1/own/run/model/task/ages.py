import torch

from potluck import Batch


class Ages:
    def __init__(self, rows):
        self.values = torch.tensor(rows.column("age").to_pylist(), dtype=torch.float32)[:, None]

    def __len__(self):
        return len(self.values)

    def batch(self, indices):
        return Batch(torch.ones(len(indices), 1), self.values[indices], len(indices))
