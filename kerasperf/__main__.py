"""`python -m kerasperf`."""

import sys

from kerasperf.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
