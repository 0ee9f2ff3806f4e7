import sys

from lazyclip._runtime.imports import naming_extras

with naming_extras():
    from lazyclip.cli import main

sys.exit(main())
