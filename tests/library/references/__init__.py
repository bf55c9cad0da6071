"""Reference implementations, each with a `run_case` function, for `record.py`."""
