"""The same as `segpilot predict`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
