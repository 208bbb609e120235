"""The Python package beside its peers."""

import argparse
import os

import costs
import dicts
import harness
import managers
import pools
import records
import streams
from trials import Trials

PARTS = {
    "streams": streams,
    "dicts": dicts,
    "managers": managers,
    "pools": pools,
    "records": records,
    "costs": costs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--only", default="", help="run the scenarios whose names contain this")
    parser.add_argument("--quick", action="store_true", help="measure once")
    parser.add_argument("--long", action="store_true", help="measure for longer, with more sizes")
    parser.add_argument("--json", action="store_true", help="print JSON lines")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part called {unknown.pop()!r}")

    os.environ["TENSHM_NAMESPACE"] = f"bench-{os.getpid()}"
    rounds, seconds = 1 if options.quick else 3, 0.5 if options.long else 0.15
    trials = Trials(
        harness.Report("python", options.json), rounds, seconds, options.only, options.long
    )
    for name in options.parts or PARTS:
        PARTS[name].run(trials)


if __name__ == "__main__":
    main()
