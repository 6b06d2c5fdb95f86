"""The options of a training run: their one table, and the code that applies it."""
