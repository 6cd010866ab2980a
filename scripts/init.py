"""The same as `segpilot init`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["init", *sys.argv[1:]]))
