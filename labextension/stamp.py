"""Prints one hash over the panel's sources and the bundle that was built from them.

The bundle's bytes depend on the checkout's path, so a fresh build can't be compared with the committed one. A build
stores this hash instead, and any later change to either side shows.
"""

import hashlib
from pathlib import Path

here = Path(__file__).parent
patterns = ("src/*", "style/*", "package.json", "package-lock.json", "tsconfig.json", "prebuilt/**/*.js*")
paths = sorted(path for pattern in patterns for path in here.glob(pattern))
print(hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in paths)).hexdigest())
