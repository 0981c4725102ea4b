"""Lists of hosts, as Slurm and Flux write them."""

import re
from itertools import product


def expand_hosts(text: str) -> list[str]:
    """The names in a list such as `a1g[0010,0011],rack[1-2]n[1-4]`."""
    hosts: list[str] = []
    for item in re.findall(r"(?:[^,\[\]\s]|\[[\d,-]*\])+", text):
        parts = re.split(r"\[([\d,-]*)\]", item)
        choices = [_numbers(part) if index % 2 else [part] for index, part in enumerate(parts)]
        hosts += map("".join, product(*choices))
    return hosts


def _numbers(text: str) -> list[str]:
    runs = re.findall(r"(\d+)(?:-(\d+))?", text)
    return [str(number).zfill(len(low)) for low, high in runs for number in range(int(low), int(high or low) + 1)]
