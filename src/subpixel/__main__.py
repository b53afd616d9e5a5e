"""``python -m subpixel`` is the ``subpixel`` command."""

import sys

from subpixel.cli import main

if __name__ == "__main__":
    sys.exit(main())
