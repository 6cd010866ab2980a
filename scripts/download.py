"""The same as `segpilot download`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["download", *sys.argv[1:]]))
