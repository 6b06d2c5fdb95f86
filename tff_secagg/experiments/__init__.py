"""Runs a process for many rounds, and keeps, resumes and compares such runs.

`runner.py` sets a run up and has its loop. In each round, `cohorts.py` draws the
clients, `rounds.py` calls the process, `rows.py` turns what happened into a row of the
history, and the callbacks of `callbacks.py` and `storage.py` pass that row on.

``privacy/`` charges each call of a private run, ``store/`` has the files of a run's
folder, and ``studies/`` runs grids of runs and draws them.
"""
