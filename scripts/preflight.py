"""The same as `segpilot preflight`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["preflight", *sys.argv[1:]]))
