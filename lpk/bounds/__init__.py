"""Generalization bounds along the chord and from several runs, those of other authors, and the measured gap."""

from lpk._run.bound import Bound
from lpk.bounds._baselines import Baseline, arora, cao_gu, infinite_width, spectral, vc
from lpk.bounds._chord import ChordBound, chord
from lpk.bounds._cross_validation import cross_validated_gap
from lpk.bounds._gap import Gap, held_out_gap
from lpk.bounds._rademacher import RademacherBound, rademacher
from lpk.bounds._resample import resample
from lpk.bounds._table import table

__all__ = [
    "Baseline",
    "Bound",
    "ChordBound",
    "Gap",
    "RademacherBound",
    "arora",
    "cao_gu",
    "chord",
    "cross_validated_gap",
    "held_out_gap",
    "infinite_width",
    "rademacher",
    "resample",
    "spectral",
    "table",
    "vc",
]
