"""Compare the runtimes on many generated programs: `python -m tests.programs`."""

import argparse
import ast
import collections
import contextlib
import secrets
import sys

from tests.programs import comparison, numeric, stock, strategies


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.programs")
    parser.add_argument("--programs", type=int, default=200, help="how many to run")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    parser.add_argument("--replay", type=ast.literal_eval, help="run this program only")
    parser.add_argument(
        "--shrink", action="store_true", help="cut down each program that differs"
    )
    return parser.parse_args()


def main():
    options = parse_arguments()
    if options.replay:
        programs = [options.replay]
    else:
        print(f"Seed {options.seed}", flush=True)
        floats = options.programs // 4
        programs = numeric.draw_programs(floats, options.seed) if floats else []
        programs += strategies.draw_programs(options.programs - floats, options.seed)
    covered, with_stock, differing = collections.Counter(), 0, 0
    with stock.Stock() if stock.AVAILABLE else contextlib.nullcontext() as theirs:
        for program in programs:
            is_numeric = "numeric" in program
            covered.update((numeric if is_numeric else strategies).features(program))
            with_stock += stock.AVAILABLE and (
                numeric if is_numeric else stock
            ).suits_stock(program)
            found = (numeric if is_numeric else comparison).differences(program, theirs)
            if found:
                differing += 1
                print(comparison.report(program, found), flush=True)
            if found and options.shrink and not is_numeric:
                small = comparison.shrink(program, theirs)
                found = comparison.differences(small, theirs)
                print("Cut down:", comparison.report(small, found), flush=True)
    for feature in sorted(strategies.FEATURES | numeric.FEATURES):
        print(f"{covered[feature]:6} {feature}")
    print(
        f"{len(programs)} programs, {with_stock} of them compared with stock TFF: "
        f"{differing} with differences."
    )
    return 1 if differing else 0


if __name__ == "__main__":
    sys.exit(main())
