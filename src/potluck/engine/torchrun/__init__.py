"""One site on several processes, which `torchrun` starts."""
