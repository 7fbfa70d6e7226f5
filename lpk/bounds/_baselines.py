"""The bounds that those from the loss path kernel are compared with."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from lpk._errors import LPKError, require_count, require_positive
from lpk._run.bound import Bound, confidence_term
from lpk.ntk._inputs import Array, as_gram, as_tensor, require_non_negative


@dataclass(frozen=True)
class Baseline:
    """The leading term of a published bound. `omits` names what stands between it and a guarantee."""

    method: str
    value: float
    omits: str


def vc(*, layers: int, parameters: int, samples: int) -> Baseline:
    """sqrt(layers x parameters x ln(n) / n), for a network with that many weight `layers` and n `samples`."""
    for name, count in (("layers", layers), ("parameters", parameters), ("samples", samples)):
        require_count(name, count)
    return Baseline("VC dimension", math.sqrt(layers * parameters * math.log(samples) / samples), "constants")


def spectral(matrices: Iterable[Array], *, samples: int) -> Baseline:
    """prod ||A||_2 (sum (||A^T||_2,1 / ||A||_2)^(2/3))^(3/2) ln(width) / sqrt(n), over the layers A of a dense network.

    Each matrix has shape (outputs, inputs), and includes any factor that the network scales it by. ||A^T||_2,1 is the
    sum of the norms of A's rows, and the width is the longest side of any matrix.
    """
    require_count("samples", samples)
    layers = [as_tensor("A matrix", matrix).double() for matrix in matrices] if isinstance(matrices, Iterable) else []
    if not layers or any(layer.ndim != 2 for layer in layers):
        raise LPKError(
            f"matrices holds arrays of shapes {[tuple(layer.shape) for layer in layers]}; it must be a list with one "
            "(outputs, inputs) matrix for each layer. Leave out biases; convolutions are not covered."
        )
    norms = [float(torch.linalg.matrix_norm(layer, 2)) for layer in layers]
    ratios = [float(layer.norm(dim=1).sum()) / norm for layer, norm in zip(layers, norms, strict=True) if norm]
    complexity = math.prod(norms) * sum(ratio ** (2 / 3) for ratio in ratios) ** 1.5
    width = max(max(layer.shape) for layer in layers)
    value = complexity * math.log(width) / math.sqrt(samples)
    return Baseline("spectral norm", value, "constants, the margin and the inputs' norm")


def arora(kernel: Array, y: Array) -> Baseline:
    """sqrt(2 y^T H^-1 y / n), of Arora et al. 2019, for a kernel H of shape (n, n) and labels -1 and +1.

    Their H, for inputs x of norm 1, is `ntk.mlp(x * sqrt(features), depth=1, frozen_readout=True).ntk`.
    Repeated samples count once.
    """
    return Baseline("Arora et al.", math.sqrt(2 * _label_norm(kernel, y)), "a term of order sqrt(ln(n) / n)")


def cao_gu(kernel: Array, y: Array, *, layers: int) -> Baseline:
    """layers x sqrt(y^T K^-1 y / n), of Cao and Gu 2019, for the NTK K, shape (n, n), and labels -1 and +1.

    `layers` counts weight layers: one more than `depth` in `ntk.mlp`. Repeated samples count once.
    """
    require_count("layers", layers)
    return Baseline("Cao and Gu", layers * math.sqrt(_label_norm(kernel, y)), "constants and logarithms")


def infinite_width(
    kernel: Array, *, rkhs_norm: float, time: float, lipschitz: float = 1.0, delta: float = 0.01
) -> Bound:
    """The bound for a flow under a constant NTK K, shape (n, n): complexity = (rho B sqrt(T) / n) sqrt(sum |K_ij|).

    `rkhs_norm` (B) and `time` (T) are the last entries of a flow's history. `lipschitz` (rho) is the loss's largest
    slope in the network's one output: 1 for the logistic and hinge losses.
    """
    gram = as_gram("kernel", kernel).double()
    rkhs_norm, time = (v.item() if isinstance(v, Tensor) and v.numel() == 1 else v for v in (rkhs_norm, time))
    require_non_negative("rkhs_norm", rkhs_norm)
    require_non_negative("time", time)
    require_positive("lipschitz", lipschitz)
    complexity = lipschitz * rkhs_norm * math.sqrt(time * float(gram.abs().sum())) / len(gram)
    return Bound("infinite width", complexity, confidence_term(delta, len(gram)), delta, ())


def _label_norm(kernel: Array, y: Array) -> float:
    """y^T K^-1 y / n over the distinct samples."""
    gram, labels = as_gram("kernel", kernel), as_tensor("y", y)
    epsilon, gram, labels = torch.finfo(gram.dtype).eps, gram.double(), labels.double().to(gram.device)
    if labels.shape != gram.shape[:1]:
        raise LPKError(f"y has shape {tuple(labels.shape)}; it must hold one label for each of {len(gram)} samples.")
    if (labels.abs() != 1).any():
        raise LPKError("y holds values other than -1 and +1; for labels 0 and 1 pass 2 * y - 1.")
    # The arc cosine in a ReLU kernel leaves half the digits between a sample and its copy.
    lengths = gram.diagonal()[:, None] + gram.diagonal()
    same = (lengths - 2 * gram).abs() <= max(1e-7, 10 * epsilon) * lengths
    if (same & (labels[:, None] != labels)).any():
        raise LPKError(
            "Two samples are the same to this kernel and differ in label, so the bound is infinite; drop one."
        )
    kept = ~same.tril(-1).any(1)
    values, vectors = torch.linalg.eigh(gram[kept][:, kept])
    if values[0] <= epsilon * values[-1]:
        raise LPKError(
            f"kernel has eigenvalues from {values[0]:.3g} to {values[-1]:.3g}, and must be positive definite within "
            "its precision. Compute it in float64, or from a wider network."
        )
    return float(((vectors.T @ labels[kept]).square() / values).mean())
