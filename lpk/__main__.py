"""`python -m lpk`."""

import sys

from lpk._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
