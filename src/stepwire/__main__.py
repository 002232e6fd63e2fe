import sys

from stepwire._cli import main

sys.exit(main())
