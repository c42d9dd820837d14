import sys

from spanattn.cli import main

sys.exit(main())
