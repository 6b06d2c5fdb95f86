"""Runs every benchmark. Tables go to the terminal, and the rest to runs/bench."""

from benchmarks import everything, growth, pairwise, pfl, plot, runtimes, verified

for module in (runtimes, pfl, growth, pairwise, verified, everything, plot):
    module.main()
    print()
