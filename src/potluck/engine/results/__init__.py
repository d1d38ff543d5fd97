"""The run folder: checkpoints, the summary and the trained models."""
