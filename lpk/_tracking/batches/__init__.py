"""Learning which batch the loop is about to train on. Start at `announcer.py`."""
