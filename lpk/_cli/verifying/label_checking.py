"""The check of the labels that `lpk verify --out` stores with the built-in network's runs."""

import json
from dataclasses import replace

import numpy as np
import torch

from lpk._cli.verifying import network, out_of_fold
from lpk._cli.verifying.problem import Problem
from lpk._run.label_check import LabelCheck

MOST_ROWS = 100_000
# The most for rows x features, rows x classes, and rows x features x classes. Each takes up to 80 s on one core.
_MOST_VALUES, _MOST_PROBABILITIES, _MOST_PRODUCTS = 20_000_000, 2_000_000, 200_000_000
_FARTHEST = 1e12  # in spreads of the usual targets; the square of more could overflow in a fit
# The texts go into a safetensors header, which may not pass 100 MB. The last length always fits.
_MOST_TEXT_BYTES, _TEXT_LENGTHS = 40_000_000, (1000, 200, 50, 8)


def with_label_check(problem: Problem, data: network.Data, asked_task: str | None) -> Problem:
    """`problem` with a check of the labels of its `data`, or with the reason why there is none in its description."""
    try:
        check = check_labels(data, network.task_of(data, asked_task)[0])
    except Exception as error:  # such as a lack of memory; the checks of the identity do not depend on this one
        return replace(problem, description=f"{problem.description} The labels could not be checked ({error!r}).")
    description = f"{problem.description}\n{check.method}"
    return replace(problem, description=description, source=replace(problem.source, label_check=check))


def check_labels(data: network.Data, task: str) -> LabelCheck:
    """Score each usable row, or a random part within the limits, by how far its label is from its prediction."""
    usable = data.usable_rows()
    classes = min(len(np.unique(data.targets[usable])), network.MOST_CLASSES) if task == "classes" else 1
    width = data.features(usable[:1]).shape[1]
    most = min(MOST_ROWS, _MOST_VALUES // width, _MOST_PROBABILITIES // classes, _MOST_PRODUCTS // (width * classes))
    rows = np.sort(data.shuffled_rows()[:most])
    judge = _judge_classes if task == "classes" else _judge_numbers
    scores, suggestions, meaning = judge(data.features(rows), data.targets[rows])

    names = [] if data.names is None else data.names[rows].tolist()
    (labels, suggestions, names), cut = _within_header([network.label_texts(data.targets[rows]), suggestions, names])
    covered = f"all {len(rows)} rows" if len(rows) == len(usable) else f"{len(rows)} of the {len(usable)} rows"
    method = (
        f"Labels are checked in {covered}{'' if len(usable) == len(data.targets) else ' that have one'}"
        f"{'' if len(rows) == len(usable) else ', drawn at random, which is the limit for data of this shape'}. Each "
        f"row is predicted by a linear model and randomized trees that were fitted without it. {meaning}{cut}"
    )
    return LabelCheck(torch.from_numpy(rows), torch.from_numpy(scores), labels, suggestions, names or None, method)


def _judge_classes(x: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, list[str], str]:
    """Each row's score and likeliest class, and a sentence on what the score means."""
    classes, y = np.unique(targets, return_inverse=True)
    probabilities, rows = out_of_fold.predictions(x, y).astype(np.float64), np.arange(len(y))
    own = probabilities[rows, y]
    probabilities[rows, y] = 0
    scores = probabilities.max(1) - own
    meaning = (
        "A score is the probability of the likeliest other class less that of the label; "
        f"it is positive in {(scores > 0).sum()} rows."
    )
    return scores, network.label_texts(classes[np.where(scores > 0, probabilities.argmax(1), y)]), meaning


def _judge_numbers(x: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, list[str], str]:
    """Each row's score and predicted value, and a sentence on what the score means."""
    unit = float(np.abs(targets.astype(np.float64)).max()) or 1.0  # divided first, so that nothing overflows
    y = targets.astype(np.float64) / unit
    usual = out_of_fold.without_outliers(y)
    centre, spread = usual.mean(), np.ptp(usual) or 1.0
    # Far targets may be typos, which spoil a fit, or a true group. So a fit with them counts where it is much nearer,
    # and where even the fit without them puts the row more than half way to such a group.
    fitted = [usual] if np.array_equal(usual, y) else [usual, y]
    scaled = [(own - centre).clip(-_FARTHEST * spread, _FARTHEST * spread) / spread for own in fitted]
    fits = [centre + spread * out_of_fold.predictions(x, own)[:, 0].astype(np.float64) for own in scaled]
    is_far = 2 * np.abs(fits[0] - centre) > np.abs(usual[usual != y] - centre).min(initial=np.inf)
    predicted = np.where(is_far | (2 * np.abs(y - fits[-1]) < np.abs(y - fits[0])), fits[-1], fits[0])
    errors = np.abs(y - predicted)
    digits = 4 + max(0, round(np.log10(abs(centre) / spread or 1)))  # enough to tell years or timestamps apart
    suggestions = np.array([float(f"{value * unit:.{digits}g}") for value in predicted.tolist()])
    meaning = "A score is the distance from the label to the prediction, in units of the mean distance."
    return errors / (errors.mean() or 1), network.label_texts(suggestions), meaning


def _within_header(columns: list[list[str]]) -> tuple[list[list[str]], str]:
    """The `columns` of text, cut short if a run's file could not hold them, and a sentence that says so, if any."""
    remark = ""
    for length in _TEXT_LENGTHS:
        # A header is JSON within JSON, so that one character may take 14 bytes.
        if sum(len(json.dumps(json.dumps(text))) + 2 for column in columns for text in column) <= _MOST_TEXT_BYTES:
            break
        columns = [[text if len(text) <= length else f"{text[: length - 1]}…" for text in own] for own in columns]
        remark = f" Names and labels are cut to {length} characters."
    return columns, remark
