"""Predicting each row's target from the other rows, by a blend of a linear model and randomized trees.

Targets have shape (rows,): the classes' numbers, counted from 0, or floats for regression. Predictions have shape
(rows, classes), and are probabilities, or shape (rows, 1) for regression.
"""

import math
import warnings
from collections.abc import Iterator

import numpy as np

from lpk._progress import progress_bar

_FOLDS = 5
_TREES, _LEAF_ROWS, _SPLIT_FEATURES = 60, 3, 24
_MOST_TREE_ROWS = 2_000_000  # trees x rows: on many rows a tree costs more, so there are fewer
_PENALTIES, _ITERATIONS = (100.0, 10.0, 1.0), 50
# Among so many distinct rows, a few equal ones are copies. Otherwise they are separate cases of few categories.
_MANY_DISTINCT, _FEW_COPIES = 50, 10


def predictions(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's prediction by models that were fitted without it, blended to suit the targets best."""
    from sklearn.exceptions import ConvergenceWarning

    scaled, ranks = _scaled_and_ranked(x)
    is_regression = y.dtype.kind == "f"
    found = np.zeros((len(_PENALTIES) + 1, len(y), 1 if is_regression else y.max() + 1), np.float32)
    folds = _folds(ranks, y)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a fit that is cut short only counts less in the blend
        warnings.filterwarnings("ignore", "The number of unique classes")
        for fold in progress_bar(True, "Labels", np.unique(folds)):
            train, test = np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
            outputs = np.array([0]) if is_regression else np.unique(y[train])
            if len(np.unique(y[train])) == 1:
                found[:, test, outputs[0]] = y[train[0]] if is_regression else 1
                continue
            own = [*_linear(scaled[train], y[train], scaled[test]), _trees(ranks[train], y[train], ranks[test])]
            found[:, test[:, None], outputs] = own
    linear, trees = min(found[:-1], key=lambda predicted: _loss(predicted, y)), found[-1]
    share = min(np.linspace(0, 1, 11).tolist(), key=lambda share: _loss(share * trees + (1 - share) * linear, y))
    return share * trees + (1 - share) * linear


def without_outliers(values: np.ndarray) -> np.ndarray:
    """`values`, shape (rows,), clipped far outside the range of their middle 80%, unless those are all equal."""
    low, high = np.quantile(values, [0.1, 0.9])
    return values.clip(low - 3 * (high - low), high + 3 * (high - low)) if high > low else values


def _scaled_and_ranked(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features standardized, for the linear model, and as ranks, so that heavy tails do not waste trees' cuts."""
    scaled, ranks = np.zeros(x.shape, np.float32), np.zeros(x.shape, np.float32)
    for place, column in enumerate(x.T):
        values = column.astype(np.float64)
        ranks[:, place] = np.unique(values, return_inverse=True)[1]
        values = without_outliers(values / (np.abs(values).max() or 1))  # divided first, so that nothing overflows
        if np.ptp(values):
            scaled[:, place] = ((values - values.mean()) / (values.std() or 1)).clip(-6, 6)
    return scaled, ranks


def _folds(ranks: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each row's fold. A class is dealt out evenly, and copies of a row stay together, lest they vouch for it."""
    first: dict[bytes, int] = {}
    leaders = np.array([first.setdefault(row.tobytes(), place) for place, row in enumerate(ranks)])
    are_copies = (np.bincount(leaders)[leaders] <= _FEW_COPIES) & (len(first) >= _MANY_DISTINCT)
    leaders = np.where(are_copies, leaders, np.arange(len(y)))
    shuffled = np.random.default_rng(0).permutation(np.unique(leaders))
    folds = np.zeros(len(y), np.int64)
    folds[shuffled[y[shuffled].argsort(kind="stable")]] = np.arange(len(shuffled)) % _FOLDS
    return folds[leaders]


def _linear(x: np.ndarray, y: np.ndarray, unseen: np.ndarray) -> Iterator[np.ndarray]:
    """The predictions for `unseen` rows of a linear model of (x, y), under each of the penalties."""
    from sklearn.linear_model import LogisticRegression, Ridge

    classifier = LogisticRegression(max_iter=_ITERATIONS, warm_start=True)
    for penalty in _PENALTIES:
        if y.dtype.kind == "f":
            yield Ridge(penalty, solver="lsqr", max_iter=_ITERATIONS).fit(x, y).predict(unseen)[:, None]
        else:
            yield classifier.set_params(C=1 / penalty).fit(x, y).predict_proba(unseen)


def _trees(x: np.ndarray, y: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """The mean prediction for `unseen` rows of extremely randomized trees of (x, y). One is in memory at a time."""
    from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

    features = min(x.shape[1], max(_SPLIT_FEATURES, math.isqrt(x.shape[1])))
    kind = ExtraTreeRegressor if y.dtype.kind == "f" else ExtraTreeClassifier
    tree = kind(min_samples_leaf=_LEAF_ROWS, max_features=features, random_state=np.random.RandomState(0))
    x, total, count = np.asfortranarray(x), np.zeros(()), min(_TREES, _MOST_TREE_ROWS // len(x))
    for _ in range(count):
        tree.fit(x, y, check_input=False)
        total = total + (tree.predict(unseen)[:, None] if y.dtype.kind == "f" else tree.predict_proba(unseen))
    return total / count


def _loss(predicted: np.ndarray, y: np.ndarray) -> float:
    """The mean absolute error or the Brier score. Wrong targets sway these less than squares and logarithms."""
    if y.dtype.kind == "f":
        return float(np.abs(predicted[:, 0] - y).mean())
    return float((np.square(predicted).sum(1) - 2 * predicted[np.arange(len(y)), y]).mean())
