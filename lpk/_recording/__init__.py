"""A run's step records on disk, and the accounts of such a run for probes chosen later."""
