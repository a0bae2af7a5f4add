"""Which fnllm this process runs."""

import datetime

VERSION = "0.2.0"  # Workers compare it.
IMPORTED_AT = datetime.datetime.now(datetime.UTC)  # Before any other module was read.
