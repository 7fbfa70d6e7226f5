"""Ranking architectures by the Gene score after a short training."""

from lpk.nas._gene import gene
from lpk.nas._ranking import Ranking, Score
from lpk.nas._search import search

__all__ = ["Ranking", "Score", "gene", "search"]
