"""Runs a process from `build_fed_buff` on the simulated clock.

- `schedule.py` is the queue of events. It knows only numbers, and decides who lands in
  which buffer.
- `trips.py` says how long each client takes, and whether its upload arrives.
- `rounds.py` runs each full buffer as a round, and keeps the models that clients
  still train from.

A client's training is run only once its buffer is full, from the model that it had
downloaded. So work that is wasted takes simulated time and bytes, but no CPU.
"""
