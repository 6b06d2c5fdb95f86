"""All that stands between this library and a TFF that is no longer maintained.

- Getting TFF to run on today's TensorFlow: `requirement.py` checks that it is there,
  `install.py` adds it, and `on_import.py` adapts it, with `keras_versions.py`,
  `extras.py` and `process_wide.py`.
- Saying what TFF's protos have no place for: `marks.py`, `mark_types.py`, `refusals.py`
  and `field_order.py`.
- Reading and editing traced computations: `constants.py`, `noise_additions.py` and
  `noise_flow.py`.
"""
