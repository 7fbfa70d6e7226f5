"""Sets of samples that a user hands over whole, such as probes. Start at `sample_set.py`."""
