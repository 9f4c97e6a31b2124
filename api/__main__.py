"""`python -m torusplan`."""

import sys

from torusplan.cli import main

if __name__ == "__main__":
    sys.exit(main())
