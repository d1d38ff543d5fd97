"""The built-in networks. Each file imports only torch, because a copy is saved with the model."""
