"""``python -m tff_secagg`` is the ``tff-secagg`` command."""

import sys

from tff_secagg.cli import main

if __name__ == "__main__":
    sys.exit(main())
