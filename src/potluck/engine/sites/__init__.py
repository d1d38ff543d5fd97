"""A site's side of a run: its data, its state, and its answers to calls."""
