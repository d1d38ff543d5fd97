"""Train one model on data that stays with its owners."""
