"""The same as `segpilot train`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
