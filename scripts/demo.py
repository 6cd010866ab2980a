"""The same as `segpilot demo`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["demo", *sys.argv[1:]]))
