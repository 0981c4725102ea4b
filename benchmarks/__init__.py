"""Timings and soaks, through real kernels. They share the tests' harness."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
