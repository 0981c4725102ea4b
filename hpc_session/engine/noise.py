"""What torch's C++ prints about faults that the session explains itself, or has caused. The log keeps all of it."""

import re

_STACK = r"Exception raised from [^\n]*(?:\n(?:frame #|<omitting )[^\n]*)+\n*"
_ERROR = r"\[E[\d :.]*(?:ProcessGroup(?:NCCL|Gloo)\.cpp|FlightRecorder\w*\.[ch]pp):\d+\]"
_NCCL2 = r"\[(?:E[\d :.]*\w+\.cpp:\d+\] \[TC\]|W[\d :.]*\w+\.cpp:\d+\] \[TC\][^\n]* was aborted)"
_STORE_ABORTED = r"\[W[\d :.]*TCPStore\.cpp:\d+\] \[c10d\] \w+ failed"
# A record's first line may be followed by a few more and a C++ stack, or by a Python one.
_REST = rf"(?:[^\[\n][^\n]*\n|\n){{0,12}}?{_STACK}|(?:#\d+ [^\n]*\n)+\n?"
_RECORD = re.compile(rf"(?:\[rank\d+\]:)?(?:{_ERROR}|{_NCCL2}|{_STORE_ABORTED})[^\n]*\n(?:{_REST})?")
_PROFILER = re.compile(r"^(?:USDT|STAGE):[\d :-]+ \w+\.cpp:\d+\] [^\n]*\n", re.MULTILINE)


def without_torch_logs(text: str) -> str:
    return _PROFILER.sub("", _RECORD.sub("", text)) if "pp:" in text else text


def without_stacks(text: str) -> str:
    return re.sub(_STACK, "", text)
