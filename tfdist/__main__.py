"""`python -m tfdist`, the same as the `tfdist` script."""

import sys

from tfdist.cli import run

if __name__ == "__main__":
    sys.exit(run())
