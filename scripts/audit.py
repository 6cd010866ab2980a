"""The same as `segpilot audit`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["audit", *sys.argv[1:]]))
