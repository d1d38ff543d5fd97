"""Recipes, rounds, local training, evaluation and the run folder. Back ends only deliver calls."""
