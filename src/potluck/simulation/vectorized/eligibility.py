"""Decide whether a run's sites can train at once (the cohort path), and how many at a time."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from potluck.core.markers import loss_of_outputs, plain_fit, proximal_fit, replies_with_change
from potluck.core.steps import Reply
from potluck.core.strategy import Strategy
from potluck.data.examples import Batch, Examples
from potluck.data.images import LazyPixels
from potluck.data.torch_examples import DatasetExamples
from potluck.engine.rounds.plan import RunPlan
from potluck.engine.sites.runtime import SiteRuntime
from potluck.simulation.vectorized.batches import SiteBatches
from potluck.simulation.vectorized.tracing import CannotVectorize, generator_states, trace_model
from potluck.simulation.vectorized.trainer import VectorizedTrainer
from potluck.training.devices import seed_globals
from potluck.training.replica import Replica
from potluck.training.settings import LocalSettings
from potluck.training.trainer import FitHooks

MIN_BLOCK_SITES = 4
MIN_ROUND_SITES = 2 * MIN_BLOCK_SITES
MAX_BLOCK_SITES = 32
MAX_BLOCK_BYTES = 256 * 2**20
"""The most memory for the weights of the sites that train at once. Their rows may use as much."""
MAX_CONVOLUTION_WORK = 10_000_000
"""The most multiplications that convolutions may take for one site's batch.

Above that, training sites at once is no faster. LeNet is below the limit at 32 rows, and above it
at 64.
"""

# The `[local]` settings that sites can use while they train at once. Every other setting, including
# any that is added later, must be at its default.
_SUPPORTED_SETTINGS = {
    *("lr", "momentum", "weight_decay", "schedule", "warmup", "clip"),
    *("batch_size", "epochs", "steps", "drop_last"),
}


def max_block_size(plan: RunPlan, runtime: SiteRuntime) -> int:
    """Return the most sites that train at once, or raise `CannotVectorize` if none should."""
    if not plan.recipe.cohort_path:
        raise CannotVectorize("cohort_path is false")
    if not runtime.trains_network:
        raise CannotVectorize("the task trains no network")
    if runtime.protections:
        raise CannotVectorize(f"{runtime.protections[0].name} needs each site's own update")
    _check_settings(runtime)
    if plan.cohort_size < MIN_ROUND_SITES:
        raise CannotVectorize(f"a round has fewer than {MIN_ROUND_SITES} sites")
    local, sizes = plan.recipe.local, plan.sizes("train")
    examples = runtime.sites[next(iter(sizes))].examples["train"]
    model_bytes = sum(p.nbytes for p in runtime.trainer.replica.parameters.values())
    if 2 * model_bytes * MIN_BLOCK_SITES > MAX_BLOCK_BYTES:
        raise CannotVectorize("the model is too large to hold for several sites")
    largest = max(sizes.values())
    rows = local.steps * local.batch_size if local.steps else (local.epochs or 1) * largest
    site_bytes = max(2 * model_bytes, rows * _one_row_batch(examples).inputs.nbytes)
    if site_bytes * MIN_BLOCK_SITES > MAX_BLOCK_BYTES:
        raise CannotVectorize("the sites are too large to hold several at once")
    try:
        vectorized = make_vectorized_trainer(runtime, examples)
        if vectorized.trace.convolution_work * min(rows, local.batch_size) > MAX_CONVOLUTION_WORK:
            raise CannotVectorize("one site's convolutions are large enough to run well alone")
        _check_against_sequential(vectorized, examples)
    except CannotVectorize:
        raise
    except Exception as error:  # a real fault in the user's code shows again in training
        kind = type(error).__name__
        raise CannotVectorize(
            f"the model or its loss fails on several sites at once ({kind})"
        ) from error
    return min(MAX_BLOCK_SITES, MAX_BLOCK_BYTES // site_bytes)


def make_vectorized_trainer(runtime: SiteRuntime, examples: Examples) -> VectorizedTrainer:
    """Trace the runtime's model on one of these examples, and return a trainer for it."""
    trainer, recipe = runtime.trainer, runtime.recipe
    spare = Replica(trainer.objective, recipe.seed, trainer.compute.device)
    traced = trace_model(spare, _one_row_batch(examples).inputs.to(trainer.compute.device))
    return VectorizedTrainer(trainer, traced, _proximal_mu(recipe.strategy))


def _check_settings(runtime: SiteRuntime) -> None:
    if runtime.recipe.task.task_traits().runs_own_loop:
        raise CannotVectorize("the training loop is the user's own")
    if runtime.trainer.replica.private:
        raise CannotVectorize("parts of the model are private")
    if _proximal_mu(runtime.recipe.strategy) and runtime.recipe.local.clip:
        raise CannotVectorize("FedProx is combined with local.clip")
    if not loss_of_outputs.is_on(runtime.trainer.objective.loss):
        raise CannotVectorize("the task computes its loss in a way of its own")
    for key, value in runtime.recipe.local:
        if key not in _SUPPORTED_SETTINGS and value != LocalSettings.model_fields[key].default:
            raise CannotVectorize(f"local.{key} is set")
    types = {parameter.dtype for parameter in runtime.trainer.replica.parameters.values()}
    if runtime.trainer.compute.half or types not in ({torch.float32}, {torch.float64}):
        raise CannotVectorize("the precision is not fp32")


def vectorizable_step(strategy: Strategy) -> Callable[..., Reply]:
    """Return the strategy's `train` step, if it only trains and replies with the weights' change.

    Raise `CannotVectorize` if the step does anything else.
    """
    train: Any = getattr(strategy, "train", None)
    if not replies_with_change.is_on(train):
        raise CannotVectorize(f"the strategy {strategy.name} does local work of its own")
    return cast(Callable[..., Reply], train)


def _proximal_mu(strategy: Any) -> float:
    """Return FedProx's `mu` if the strategy trains as FedProx does, or 0 if as FedAvg does."""
    vectorizable_step(strategy)
    if plain_fit.is_on(strategy.fit):
        return 0.0
    if proximal_fit.is_on(strategy.fit):
        return float(strategy.mu)
    raise CannotVectorize(f"the strategy {strategy.name} does local work of its own")


def _one_row_batch(examples: Examples) -> Batch:
    if isinstance(examples, DatasetExamples) and examples.collate_fn:
        raise CannotVectorize("a collate_fn may give each batch another shape")
    if isinstance(getattr(examples, "inputs", None), LazyPixels):
        raise CannotVectorize("the images are too large to hold many sites' at once")
    batch = examples.batch(torch.zeros(1, dtype=torch.int64))
    if not (isinstance(batch.inputs, Tensor) and isinstance(batch.targets, Tensor)):
        raise CannotVectorize("the inputs or the targets are not one tensor")
    return batch


def _check_against_sequential(vectorized: VectorizedTrainer, examples: Examples) -> None:
    """Train two made-up sites at once and then in turn, and raise if the results differ.

    This finds differences that tracing the model cannot show.
    """
    trainer = vectorized.trainer
    start = trainer.replica.read()
    batches = [torch.tensor(rows) % len(examples) for rows in ([0, 1, 2], [3, 4])]
    sites, expected = [], start.zeros()
    for seed, batch in enumerate(batches):
        seed_globals(seed, trainer.compute.device)
        sites.append(SiteBatches.of(examples, [batch.numpy()], len(batch), 1, seed))
        seed_globals(seed, trainer.compute.device)
        expected += trainer.fit(start, examples, [batch], 1, FitHooks()).weights - start
    trainer.replica.write(start)
    before = generator_states()
    found, _ = vectorized.fit(start, sites, 1)
    error, change, size = (
        math.hypot(*(tensor.double().norm() for tensor in weights.values()))
        for weights in (found - expected, expected, start.parameters)
    )
    if generator_states() != before or not error <= 1e-3 * change + 1e-6 * size:
        raise CannotVectorize("a trial gave other weights than training each site in turn")
