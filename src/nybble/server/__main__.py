"""`python -m nybble.server` is `nybble serve`."""

import sys

from nybble.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
