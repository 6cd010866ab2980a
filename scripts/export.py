"""The same as `segpilot export`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
