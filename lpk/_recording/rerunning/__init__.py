"""Running a recording of batches again, and checking that it comes out as it did. Start at `baseline.py`."""
