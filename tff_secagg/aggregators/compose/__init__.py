"""The pipeline that every aggregator is built from. Start with `chain.py`."""
