"""The coordinator's side of a run: the plan, the round loop, and the calls of a round."""
