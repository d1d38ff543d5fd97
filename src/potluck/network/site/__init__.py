"""A data owner's side: datasets, policy, and the process that answers calls."""
