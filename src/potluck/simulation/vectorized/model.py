"""Run and train a traced model for many sites at once, each with weights of its own."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.nn import functional

from potluck.core.weights import Weights
from potluck.simulation.vectorized.convolution import (
    group_channels,
    grouped_conv2d,
    grouped_nodes,
    ungroup_channels,
)
from potluck.simulation.vectorized.linear import SiteMatrices, make_site_matrices
from potluck.simulation.vectorized.sgd import BatchedSgd, ParameterCopies
from potluck.simulation.vectorized.tracing import ModelTrace, run_node


class VectorizedModel:
    """A traced model with a copy of its parameters for each of the sites that train at once.

    The rows of all sites pass through it as one batch, site after site, equally many for each.
    """

    def __init__(
        self, trace: ModelTrace, start: Weights, sgd: BatchedSgd, seeds: Sequence[int]
    ) -> None:
        """Give every site the weights `start`. `seeds` holds each site's seed for dropout."""
        self._trace = trace
        self._grouped = grouped_nodes(trace)
        self._tensors = {**trace.tensors, **start}
        self._sgd = sgd
        self._seeds = seeds
        self._generators: dict[int, torch.Generator] = {}
        self._matrices: dict[str, SiteMatrices] = {}
        others = sorted(trace.trained.difference(trace.linear.values()))
        self._copies = {name: ParameterCopies(start[name], sgd) for name in others}
        """The parameters other than the linear layers' weights, which are in `_matrices`."""

    def forward(self, step: int, inputs: Tensor, lengths: Sequence[int]) -> Tensor:
        """Return the outputs of a step. Only `lengths[i]` rows of site i are real, not padding."""
        self._step, self._lengths = step, lengths
        self._leaves = {
            name: copies.values[: len(lengths)].requires_grad_()
            for name, copies in self._copies.items()
        }
        self._values: dict[fx.Node, Any] = {}
        for node in self._trace.nodes:
            if node.op == "placeholder":  # the first is the input, and others keep their defaults
                self._values[node] = node.args[0] if self._values else inputs
            else:
                self._values[node] = self._evaluate(node)
        return cast(Tensor, self._values[node])

    def take_step(self, loss: Tensor) -> None:
        """Take one SGD step at each site. `loss` is the sum of the sites' losses."""
        loss.backward()
        gradients = {name: cast(Tensor, leaf.grad) for name, leaf in self._leaves.items()}
        clip = self._make_clipper(gradients.values())
        for name, gradient in gradients.items():
            self._copies[name].take_step(self._step, clip(gradient))
        for matrices in self._matrices.values():
            inputs, gradient = matrices.factors
            matrices.take_step(self._step, inputs, clip(gradient))

    def total_change(self, weights: Tensor) -> dict[str, Tensor]:
        """Return, for each parameter, the weighted sum of the sites' changes."""
        parts: dict[str, ParameterCopies | SiteMatrices] = {**self._copies, **self._matrices}
        return {name: part.total_change(weights) for name, part in parts.items()}

    def _make_clipper(self, gradients: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
        """Return a function that scales each site's gradient as `clip_grad_norm_` would."""
        if not self._sgd.clip:
            return lambda gradient: gradient
        squares = [g.reshape(len(g), -1).square().sum(dim=1) for g in gradients]
        squares += [matrices.squared_norms() for matrices in self._matrices.values()]
        norms = torch.stack(squares).sum(dim=0).sqrt()
        scales = torch.clamp(self._sgd.clip / (norms + 1e-6), max=1)
        return lambda gradient: gradient * scales.view(-1, *[1] * (gradient.ndim - 1))

    def _evaluate(self, node: fx.Node) -> Any:
        """Compute one operation of the traced model for all sites, in the way that suits it."""
        if node.op == "get_attr":
            return self._leaves.get(str(node.target), self._tensors[str(node.target)])
        if node in self._grouped:
            return self._evaluate_grouped(node)
        if node in self._trace.linear:
            return run_node(node, self._value, partial(self._linear, self._trace.linear[node]))
        if node.target is functional.dropout:
            return run_node(node, self._value, self._dropout)
        if any(map(self._trace.trains, node.all_input_nodes)):
            return self._evaluate_per_site(node)
        return run_node(node, self._value)

    def _value(self, node: fx.Node) -> Any:
        """Return the result of an operation that has run, with the rows as its first axis.

        A convolution's result is stored with the sites along the channel axis, and is converted
        back.
        """
        value = self._values[node]
        return ungroup_channels(value, len(self._lengths)) if node in self._grouped else value

    def _evaluate_grouped(self, node: fx.Node) -> Any:
        def value(source: fx.Node) -> Any:
            if source in self._trace.batched and source not in self._grouped:
                return group_channels(self._values[source], len(self._lengths))
            return self._values[source]

        return run_node(node, value, grouped_conv2d if node.target is functional.conv2d else None)

    def _linear(self, name: str, x: Tensor, start: Tensor, bias: Tensor | None = None) -> Tensor:
        sites = len(self._lengths)
        if name not in self._matrices:
            rows = x.shape[:-1].numel() // sites
            self._matrices[name] = make_site_matrices(start, self._sgd, rows)
        return self._matrices[name](self._step, sites, x, bias)

    def _dropout(
        self, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        """Apply dropout with the very masks that each site would draw if it trained alone."""
        if not training or p == 0:
            return x
        masks = torch.zeros_like(x)
        for site, mask in enumerate(self._by_site(masks)):
            if site not in self._generators:
                self._generators[site] = torch.Generator(x.device).manual_seed(self._seeds[site])
            mask[: self._lengths[site]].bernoulli_(1 - p, generator=self._generators[site])
        return x * masks.div_(1 - p)

    def _evaluate_per_site(self, node: fx.Node) -> Tensor:
        """Compute an operation for each site with `vmap`, using that site's own parameters.

        This serves operations that have no faster form here, such as a norm or an embedding.
        """
        values = {source: self._value(source) for source in node.all_input_nodes}
        mapped = {n: value for n, value in values.items() if self._trace.trains(n)}
        mapped |= {n: self._by_site(v) for n, v in values.items() if n in self._trace.batched}

        def at_one_site(*tensors: Tensor) -> Any:
            return run_node(node, (values | dict(zip(mapped, tensors, strict=True))).__getitem__)

        outputs: Tensor = torch.vmap(at_one_site)(*mapped.values())
        return outputs.flatten(0, 1)

    def _by_site(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (len(self._lengths), -1))
