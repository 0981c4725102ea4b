"""Finds the known traps in a user's own batch script. Pure."""

import re
from collections import defaultdict

from hpc_session.schedulers import BATCH_SCHEDULERS

_BY_PREFIX = {scheduler.prefix: scheduler for scheduler in BATCH_SCHEDULERS.values()}
_WORDS = "|".join(re.escape(prefix.removeprefix("#")) for prefix in _BY_PREFIX)


def traps(script: str) -> list[tuple[str, str]]:
    """Each finding with its remedy."""
    found, directives, commands = [], defaultdict(list), list[str]()
    if "\r\n" in script:
        found.append(("The file has Windows line ends, which schedulers refuse.", "Convert it with dos2unix."))
    if not script.startswith("#!"):
        found.append(
            ("The first line is not a #! line.", "Start the file with #!/bin/bash, without a byte-order mark.")
        )
    for number, line in enumerate(script.lstrip("\ufeff").splitlines(), start=1):
        if directive := re.match(rf"(#(?:{_WORDS}))\s(.*)", line):
            if commands and not _BY_PREFIX[directive[1]].reads_late_directives:
                problem = f"Line {number}: this directive comes after a command (`{commands[0][:60]}`) and is ignored."
                found.append((problem, "Move every directive above the first command."))
            else:
                directives[directive[1]].append(directive[2])
        elif spaced := re.match(rf"(?:\s+#\s*|#\s+)({_WORDS})\s+-", line):
            remedy = f"If it should count, start it with #{spaced[1]}."
            found.append((f"Line {number}: a space makes this a comment.", remedy))
        elif line.strip() and not line.lstrip().startswith("#"):
            commands.append(line.strip())
    for prefix, texts in directives.items():
        found += _BY_PREFIX[prefix].traps(texts, "\n".join(commands))
    return found
