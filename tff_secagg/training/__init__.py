"""`train` and `predict`, over which the commands of those names are thin shells.

A run takes two steps, because importing TensorFlow is slow and most mistakes can be
found without it:

1. ``job.prepare`` checks the options, takes up those of a resumed run, loads the data
   and fills in the defaults. It returns a frozen ``Job``.
2. ``run.run`` has ``horizontal`` or ``vertical`` build the process, and makes one call
   of ``run_experiment`` inside a simulation.

Every option is one field in ``options/table.py``.
"""
