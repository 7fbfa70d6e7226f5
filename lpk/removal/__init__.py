"""What would happen without some training samples: by retraining, and predicted for every sample at once.

Both read a folder written with `Tracker(record=folder, record_as="batches")`.
"""

from lpk.removal._check import EffectsCheck
from lpk.removal._effects import Effects, effects
from lpk.removal._retrain import retrain

__all__ = ["Effects", "EffectsCheck", "effects", "retrain"]
