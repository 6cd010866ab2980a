"""The same as `segpilot evaluate`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
