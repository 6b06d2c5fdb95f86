import sys

from benchmarks.everything import main

main(sys.argv[1:])
