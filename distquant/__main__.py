import sys

from distquant.cli import main

sys.exit(main())
