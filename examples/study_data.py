"""The data that the studies share, and how they print their figures."""

import csv

import numpy as np
from sklearn.datasets import load_digits


def images(path):
    """Images and labels as arrays: `x_train` and `y_train` of an .npz, or without one scikit-learn's digits."""
    if path is None:
        digits = load_digits()
        return digits.images, digits.target
    with np.load(path) as file:
        return file["x_train"], file["y_train"]


def sentences(path):
    """Sentences and labels, from a file of lines "sentence<tab>label"."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE) if row]
    return [sentence for sentence, _ in rows], [int(label) for _, label in rows]


def report(title, results):
    """`results` has, for each seed, a figure for each method."""
    print(title)
    for name in results[0]:
        figures = [result[name] for result in results]
        print(f"  {name:<34}{np.mean(figures):6.3f}   ({', '.join(f'{figure:.3f}' for figure in figures)})")
