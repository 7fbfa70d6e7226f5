"""The data and the loss that the studies share."""

import numpy as np
import torch.nn.functional as F
from sklearn.datasets import load_digits


def loss_fn(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="none")


def images(path):
    """Images and labels as arrays: `x_train` and `y_train` of an .npz, or without one scikit-learn's digits."""
    if path is None:
        digits = load_digits()
        return digits.images, digits.target
    with np.load(path) as file:
        return file["x_train"], file["y_train"]
