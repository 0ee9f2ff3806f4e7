import sys

from lazyclip.cli import main

sys.exit(main())
