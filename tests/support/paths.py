"""Where the repository and the tools that scripts/test installs are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / os.environ.get("PACKWISE_TOOLS", ".tools")
