"""Limits far above real use, so that a slip is refused before it fills memory."""

SERVERS = 1_000
CLIENTS = 10_000_000
OWNERS = 10_000
EPOCHS = 1_000_000
BATCH_SIZE = 2**63 - 1  # So that sys.maxsize can stand for "all rows".
BINS = 10_000_000
POPULATION = 100_000_000  # If a number is drawn for each of its clients.
CORRELATED_ROUNDS = 1_000_000
CANARY_VALUES = 1_000_000_000
