"""Kernel machines f = Σ_i α_i K(·, x_i) for the objective: mean loss + (ridge/2) αᵀKα."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._errors import LPKError
from lpk._memory import require_memory
from lpk.ntk._inputs import Array, as_gram, as_tensor, require_non_negative, result_dtype
from lpk.ntk._losses import as_targets, named_loss
from lpk.ntk._solvers import box_minimum, logistic_minimum


@dataclass(frozen=True)
class Machine:
    """A kernel machine, with no intercept.

    `coefficients` is α in float64, shape (n,) or (n, outputs). A machine followed over time has `times`, and then
    its coefficients and predictions have a leading axis for them.
    """

    coefficients: Tensor
    times: Tensor | None = None

    def predict(self, kernel: Array) -> Tensor:
        """The outputs, ([times,] m[, outputs]), from the kernel (m, n) of new samples with the training samples."""
        if hasattr(kernel, "nngp"):
            raise LPKError("kernel holds two kernels and one is needed; pass its .ntk or its .nngp.")
        cross = as_tensor("kernel", kernel)
        axis = 0 if self.times is None else 1
        samples = self.coefficients.shape[axis]
        if cross.ndim != 2 or cross.shape[1] != samples:
            raise LPKError(
                f"kernel has shape {tuple(cross.shape)}; it must be (new samples, {samples}). "
                "Compute it with the new samples first and the training samples second."
            )
        outputs = torch.tensordot(cross.double(), self.coefficients.to(cross.device), dims=([1], [axis]))
        return outputs.movedim(0, axis).to(result_dtype(cross))


def _eigensystem(gram: Tensor, copies: int) -> tuple[Tensor, Tensor]:
    """Eigenvalues, zero where rounding hides them, and eigenvectors. The caller will hold `copies` such matrices."""
    require_memory(8 * copies * gram.numel(), f"A machine on {len(gram)} samples", "Use ntk.kernel_descent.")
    values, vectors = torch.linalg.eigh(gram.double())
    largest = float(values.abs().max())
    if values[0] < -1e-4 * largest:
        raise LPKError(
            f"kernel has eigenvalues from {values[0]:.3g} to {values[-1]:.3g}; pass a positive semi-definite matrix."
        )
    # The first term is the solver's rounding, the second that of the stored entries.
    floor = (len(gram) * torch.finfo(torch.float64).eps + torch.finfo(gram.dtype).eps) * largest
    return torch.where(values > max(floor, -float(values[0])), values, 0.0), vectors


def _square_loss_path(gram: Tensor, targets: Tensor, times: Tensor, ridge: float) -> Tensor:
    """α(t) = (K + n·ridge)⁻¹ (1 − exp(−t (K/n + ridge))) y, shape (times, *targets.shape)."""
    samples = len(gram)
    values, vectors = _eigensystem(gram, copies=4)
    rates = values / samples + ridge
    # A direction of rate zero changes no prediction, so it is left out, as a pseudo-inverse does.
    gains = torch.where(rates > 0, -torch.expm1(-times[:, None] * rates) / (samples * rates), 0.0)
    modes = vectors.T @ targets.reshape(samples, -1)
    return torch.einsum("ik,tko->tio", vectors, gains[:, :, None] * modes).reshape(len(times), *targets.shape)


def kernel_flow(kernel: Array, y: Array, *, times: Array, ridge: float = 0.0) -> Machine:
    """Gradient flow from f = 0 on the square loss ½(f − y)², in closed form.

    `kernel` is (n, n), and `y` is (n,) or (n, outputs). `times` may include infinity. For a network that starts at
    f₀, pass y − f₀ and add f₀ to the predictions.
    """
    gram = as_gram("kernel", kernel)
    require_non_negative("ridge", ridge)
    targets = as_targets(y, "square", len(gram), gram.new_empty(0, dtype=torch.float64))
    moments = as_tensor("times", times, finite=False).to(targets)
    if moments.ndim != 1 or not (moments >= 0).all():
        raise LPKError(f"times={times!r} cannot be used; pass a list of times of at least 0.")
    require_memory(24 * len(moments) * targets.numel(), f"Coefficients at {len(moments)} times", "Pass fewer times.")
    return Machine(_square_loss_path(gram, targets, moments, ridge), moments)


def _fit_column(gram: Tensor, y: Tensor, loss: str, penalty: float, epsilon: float) -> Tensor | None:
    """α for one output and the *summed* loss. The piecewise losses go through their duals."""
    if loss == "logistic":
        return logistic_minimum(gram, y, penalty)
    upper = 1 / penalty if penalty > 0 else math.inf
    if loss == "epsilon_insensitive":
        # α is split into its positive and negative parts.
        quadratic = torch.kron(gram.new_tensor([[1, -1], [-1, 1]]), gram)
        dual = box_minimum(quadratic, torch.cat([y, -y]) - epsilon, upper)
        return None if dual is None else dual[: len(y)] - dual[len(y) :]
    quadratic = y[:, None] * gram * y
    if loss == "squared_hinge":
        quadratic.diagonal().add_(penalty / 2)
        upper = math.inf
    dual = box_minimum(quadratic, torch.ones_like(y), upper)
    return None if dual is None else y * dual


def fit_machine(kernel: Array, y: Array, *, loss: str = "square", ridge: float = 0.0, epsilon: float = 0.1) -> Machine:
    """The machine that minimizes the mean loss + (ridge/2) αᵀKα.

    Args:
        kernel: shape (n, n), positive semi-definite.
        y: shape (n,), or (n, outputs) for one machine a column. Labels are -1 and +1.
        loss: "square" for ½(f − y)², "hinge", "squared_hinge", "logistic", or "epsilon_insensitive" for
            max(0, |f − y| − epsilon).
        ridge: 0 gives the limit from above: least squares of least norm, or the hard margin.
    """
    gram = as_gram("kernel", kernel)
    named_loss(loss, epsilon)
    require_non_negative("ridge", ridge)
    targets = as_targets(y, loss, len(gram), gram.new_empty(0, dtype=torch.float64))
    if loss == "square":
        return Machine(_square_loss_path(gram, targets, targets.new_tensor([math.inf]), ridge)[0])
    if loss == "logistic" and ridge == 0:
        raise LPKError("With ridge=0 the logistic loss has no minimum on separable data; pass a ridge above 0.")
    values, vectors = _eigensystem(gram, copies=20 if loss == "epsilon_insensitive" else 8)
    # Rounding leaves a singular kernel slightly indefinite, and the solvers need a convex problem.
    gram = (vectors * values) @ vectors.T
    columns = []
    for column in targets.reshape(len(gram), -1).T:
        alpha = _fit_column(gram, column, loss, len(gram) * ridge, epsilon)
        if alpha is None:
            raise LPKError(
                f"No machine was found for loss={loss!r} with ridge={ridge!r}: this kernel cannot fit every target "
                "(equal samples with different targets are one cause). Pass a larger ridge."
            )
        columns.append(alpha)
    return Machine(torch.stack(columns, 1).reshape(targets.shape))
