"""The wide-network limit: tangent kernels, their kernel machines and their spectra."""

from lpk.ntk._descent import kernel_descent, train_network
from lpk.ntk._empirical import empirical
from lpk.ntk._finite import finite_conv, finite_mlp
from lpk.ntk._infinite import Kernels, conv, mlp
from lpk.ntk._machines import Machine, fit_machine, kernel_flow
from lpk.ntk._spectra import EigenvalueBounds, deformed_semicircle, eigenvalue_bounds, scaled_spectrum
from lpk.ntk._two_layer import random_feature_regression, two_layer_kernels

__all__ = [
    "EigenvalueBounds",
    "Kernels",
    "Machine",
    "conv",
    "deformed_semicircle",
    "eigenvalue_bounds",
    "empirical",
    "finite_conv",
    "finite_mlp",
    "fit_machine",
    "kernel_descent",
    "kernel_flow",
    "mlp",
    "random_feature_regression",
    "scaled_spectrum",
    "train_network",
    "two_layer_kernels",
]
