"""`python -m vllm_hijack`."""

import sys

from vllm_hijack.cli import main

sys.exit(main())
