"""The weight matrices of one linear layer at many sites.

`StackedMatrices` stores a whole matrix for each site. `LowRankMatrices` stores one shared matrix,
and each site's past inputs and gradients. Inputs and gradients have the shape [sites, rows, width].
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from potluck.simulation.vectorized.products import add_low_rank, matrix_product
from potluck.simulation.vectorized.sgd import BatchedSgd, ParameterCopies

LOW_RANK_MAX_HISTORY = 1.5
"""The limit for using `LowRankMatrices`, as a multiple of the size of the weight matrix.

It is faster than `StackedMatrices` until a site's stored inputs and gradients reach about this
size.
"""


class SiteMatrices(ABC):
    """Each site's weight matrix of one linear layer, which SGD trains."""

    factors: tuple[Tensor, Tensor]
    """The inputs A and the output gradients G of the last backward pass.

    The gradient of a site's weight matrix is `G.T @ A`.
    """

    def __call__(self, step: int, sites: int, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """Return the layer's outputs. Their backward pass sets `factors`.

        The first axis of `inputs` holds the rows of the first `sites` sites, one site after
        another. `bias` has a row for each of those sites, unless it is frozen.
        """
        # A first layer's inputs need no gradient, so without a trained bias autograd would skip its
        # backward pass. The empty `anchor` does need one, which makes autograd run that pass.
        anchor = torch.empty(0, requires_grad=True)
        outputs: Tensor = _SiteLinear.apply(inputs, bias, anchor, self, step, sites)  # type: ignore[no-untyped-call]
        return outputs

    def squared_norms(self) -> Tensor:
        """Return the squared L2 norm of the gradient of each site's matrix.

        It can be computed from `factors` in two ways, and the cheaper one is used.
        """
        inputs, gradient = self.factors
        if inputs.shape[1] > gradient.shape[2]:
            return gradient.mT.bmm(inputs).square_().sum(dim=(1, 2))
        return inputs.bmm(inputs.mT).mul_(gradient.bmm(gradient.mT)).sum(dim=(1, 2)).clamp_(min=0)

    @abstractmethod
    def forward(self, step: int, inputs: Tensor) -> Tensor:
        """Return each site's inputs times its matrix."""

    @abstractmethod
    def backward(self, step: int, gradient: Tensor) -> Tensor:
        """Return the gradient of the inputs, given that of the outputs."""

    @abstractmethod
    def take_step(self, step: int, inputs: Tensor, gradient: Tensor) -> None:
        """Take one SGD step, given the inputs and the gradient of the outputs."""

    @abstractmethod
    def total_change(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the sites' changes. It can be called only once."""


def make_site_matrices(start: Tensor, sgd: BatchedSgd, rows: int) -> SiteMatrices:
    """Return a linear layer's weight matrices for many sites, which all begin as `start`.

    The result is `LowRankMatrices` or `StackedMatrices`, whichever is faster when each site has
    `rows` rows in an SGD step.
    """
    history = len(sgd.rates) * rows * sum(start.shape)
    if history <= LOW_RANK_MAX_HISTORY * start.numel():
        return LowRankMatrices(start, sgd, rows)
    return StackedMatrices(start, sgd)


class StackedMatrices(SiteMatrices):
    """A linear layer's weights, stored as a whole matrix for each site."""

    def __init__(self, start: Tensor, sgd: BatchedSgd) -> None:
        self._copies = ParameterCopies(start, sgd)

    def forward(self, step: int, inputs: Tensor) -> Tensor:
        """Multiply each site's inputs by its own matrix."""
        return inputs.bmm(self._copies.values[: len(inputs)].mT)

    def backward(self, step: int, gradient: Tensor) -> Tensor:
        """Multiply each site's output gradient by its own matrix."""
        return gradient.bmm(self._copies.values[: len(gradient)])

    def take_step(self, step: int, inputs: Tensor, gradient: Tensor) -> None:
        """Update each site's matrix in place."""
        self._copies.step_by_product(step, gradient.mT, inputs)

    def total_change(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the matrices' changes."""
        return self._copies.total_change(weights)


class LowRankMatrices(SiteMatrices):
    """A linear layer's weights, stored as one shared matrix W and a history for each site.

    A site's history is the inputs A and the output gradients G of its steps so far. Its matrix is
    `s * W + (c * G).T @ A`, where s and c come from `BatchedSgd.coefficients`. So multiplying by it
    takes one large product with W for all sites, and a small correction for each site.
    """

    def __init__(self, start: Tensor, sgd: BatchedSgd, rows: int) -> None:
        self._start = start
        self._sgd = sgd
        self._rows = rows
        self._row_factors = sgd.coefficients[..., 1:].repeat_interleave(rows, dim=-1)
        steps = len(sgd.rates)
        all_take_every_step = len(sgd.rates[-1]) == sgd.sites
        allocate = start.new_empty if all_take_every_step else start.new_zeros
        self._gradients, self._inputs = (
            allocate(sgd.sites, steps * rows, width) for width in start.shape
        )

    def forward(self, step: int, inputs: Tensor) -> Tensor:
        """Multiply the inputs by the shared matrix, and add each site's correction."""
        return self._product(step, inputs, self._start.T, self._inputs, self._gradients)

    def backward(self, step: int, gradient: Tensor) -> Tensor:
        """Multiply the output gradient by the shared matrix, and add each site's correction."""
        return self._product(step, gradient, self._start, self._gradients, self._inputs)

    def take_step(self, step: int, inputs: Tensor, gradient: Tensor) -> None:
        """Add the step's inputs and gradients to each site's history."""
        region = slice(len(inputs)), slice(step * self._rows, (step + 1) * self._rows)
        self._inputs[region], self._gradients[region] = inputs, gradient

    def total_change(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the changes, as one product of all sites' histories."""
        self._gradients.mul_((self._row_factors[-1] * weights[:, None])[..., None])
        change = matrix_product(self._gradients.flatten(0, 1).T, self._inputs.flatten(0, 1))
        if self._sgd.weight_decay:
            change.addcmul_(self._start, weights @ (self._sgd.coefficients[-1, :, 0] - 1))
        return change

    def _product(self, step: int, x: Tensor, shared: Tensor, near: Tensor, far: Tensor) -> Tensor:
        """Multiply `x` by each site's matrix: `s * (x @ shared) + (c * (x @ near.T)) @ far`.

        In the forward pass, `near` holds the sites' past inputs and `far` their past gradients. In
        the backward pass they are swapped. The class's docstring defines s and c.
        """
        sites, rows, _ = x.shape
        product = matrix_product(x.flatten(0, 1), shared).view(sites, rows, -1)
        if step == 0:
            return product
        if self._sgd.weight_decay:
            product.mul_(self._sgd.coefficients[step, :sites, :1, None])
        add_low_rank(product, x, near, far, self._row_factors[step], seen=step * rows)
        return product


class _SiteLinear(torch.autograd.Function):
    """The autograd function of a linear layer whose weights are `SiteMatrices`.

    It does not compute the weights' gradient. It stores the inputs and the output gradient, whose
    product that is, in the matrices' `factors`. It also reshapes and adds the bias, because each
    further operation that autograd records would take longer than its arithmetic.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        bias: Tensor | None,
        anchor: Tensor,
        matrices: SiteMatrices,
        step: int,
        sites: int,
    ) -> Tensor:
        """Return the layer's outputs, and keep the inputs for the backward pass."""
        *axes, width = inputs.shape
        by_site = inputs.detach().contiguous().view(sites, -1, width)
        context.save_for_backward(by_site)
        context.matrices, context.step, context.axes = matrices, step, axes
        outputs = matrices.forward(step, by_site)
        if bias is not None:
            outputs.add_(bias.unsqueeze(-2))
        # Autograd refuses an in-place ReLU on a view, and `detach` hides that this is one.
        return outputs.view(*axes, -1).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Set the matrices' `factors`, and return the gradients of the inputs and the bias."""
        matrices, (inputs,) = context.matrices, context.saved_tensors
        gradient = gradient.contiguous().view(*inputs.shape[:2], -1)
        matrices.factors = inputs, gradient
        input_gradient = bias_gradient = None
        if context.needs_input_grad[0]:
            input_gradient = matrices.backward(context.step, gradient).view(*context.axes, -1)
        if context.needs_input_grad[1]:
            bias_gradient = gradient.sum(dim=1)
        return input_gradient, bias_gradient, None, None, None, None
