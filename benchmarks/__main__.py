"""Runs every benchmark. Tables go to the terminal, and the rest to runs/bench."""

from benchmarks import growth, pairwise, plot, runtimes

for run in (runtimes.main, growth.main, pairwise.main, plot.main):
    run()
    print()
