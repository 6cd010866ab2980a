"""The same as `segpilot cross-validate`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["cross-validate", *sys.argv[1:]]))
