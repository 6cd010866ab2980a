"""The same as `segpilot compare`."""

import sys

from segpilot.cli import main

if __name__ == "__main__":
    sys.exit(main(["compare", *sys.argv[1:]]))
