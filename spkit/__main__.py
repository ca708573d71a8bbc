import sys

from spkit.cli import main

sys.exit(main())
