import sys

from tilesweep.cli.main import main

sys.exit(main())
