"""What torch's C++ prints about faults that the session explains itself, or has caused. The log keeps all of it."""

import re

_STACK = r"Exception raised from [^\n]*(?:\n(?:frame #|<omitting )[^\n]*)+\n*"
_RECORD = re.compile(
    r"(?:\[rank\d+\]:)?"
    r"(?:\[E[\d :.]*ProcessGroupNCCL\.cpp:\d+\]|\[W[\d :.]*TCPStore\.cpp:\d+\] \[c10d\] \w+ failed)[^\n]*\n"
    rf"(?:(?:[^\[\n][^\n]*\n|\n){{0,12}}?{_STACK}|(?:#\d+ [^\n]*\n)+\n?)?"
)


def without_log_records(text: str) -> str:
    return _RECORD.sub("", text) if ".cpp:" in text else text


def without_stacks(text: str) -> str:
    return re.sub(_STACK, "", text)
