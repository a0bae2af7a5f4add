import sys

from fnllm.cli import main

sys.exit(main())
