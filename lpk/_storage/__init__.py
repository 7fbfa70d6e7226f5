"""Files, their formats and versions, and digests. Start at `files.py`."""
