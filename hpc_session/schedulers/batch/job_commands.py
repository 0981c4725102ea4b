"""Finds the commands of a user's job script that start a training, without running the script. Pure."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(['"]?)(\w+)\1[^\n]*\n.*?^\s*\2$""", re.DOTALL | re.MULTILINE)
_TOKEN = re.compile(r"""#.*|\d*[<>]&\d*|&>|&&|\|&|[\n;&|]|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|'"])+""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?\}")
_ARRAY = re.compile(r"(?<=\w=)\(([^()]*)\)")
_KEYWORDS = {"export", "local", "then", "do", "else", "if", "!", "{", "("}
_WRAPPERS = re.compile(
    r"time|env|exec|eval|nohup|timeout|stdbuf|numactl|nsys|(ba|z)?sh|singularity|apptainer|shifter|podman-hpc"
)
_RUNNERS = {"uv", "poetry", "pixi", "conda", "mamba", "micromamba"}
_OF_OTHER_NODES = {"ssh", "pdsh", "ray"}
_LOOK_UPS = {"hostname", "nvidia-smi", "rocm-smi", "echo", "mkdir", "cp", "rsync", "tar", "rm", "ls", "printenv"}
_SPAWNERS = re.compile(
    r"(torchrun|deepspeed|accelerate launch|fabric run|torch\.distributed\.(run|launch)|accelerate\.commands\.launch)"
    r"(?!\S)"
)


@dataclass(frozen=True)
class Start:
    """One command that may start the training."""

    launcher: str  # what starts it on other nodes, if anything
    launcher_words: list[str]  # from there up to the program
    program: str  # "python", a program that starts a process for each GPU, or nothing if it is unknown
    arguments: list[str]

    @property
    def spawns(self) -> bool:
        return self.program not in ("", "python")

    @property
    def own_words(self) -> list[str]:
        """The arguments before the training script. Those after it are the script's."""
        return list(takewhile(lambda word: not word.endswith(".py"), self.arguments))

    @property
    def has_own_shell(self) -> bool:
        """Whether a shell on each node may be the one that fills in the variables."""
        return any(re.fullmatch(r"-\w*c|(.*/)?(ba|z)?sh", word) for word in self.launcher_words)


def find(body: str, launchers: set[str]) -> list[Start]:
    """Plain Python counts only where nothing else is launched, since it may just prepare the data."""
    starts = [start for words in _commands(body) if (start := _start(words, launchers))]
    launched = [start for start in starts if start.launcher]
    return (
        [start for start in starts if start.spawns]
        or [start for start in launched if start.program]
        or launched
        or [start for start in starts if start.program]
        or starts
    )


def uses_background(body: str) -> bool:
    """Whether any commands run side by side."""
    return "&" in _tokens(body)


def _tokens(body: str) -> list[str]:
    text = _HERE_DOCUMENT.sub("", body).replace("\\\n", " ")
    for _ in range(3):  # they nest
        text = _SUBSTITUTION.sub("$?", text)
    return _TOKEN.findall(_ARRAY.sub(lambda array: '"' + array[1].replace('"', "") + '"', text))


def _commands(body: str) -> Iterator[list[str]]:
    """Each one's words, with the script's own variables filled in, and without quotes."""
    variables: dict[str, str] = {}
    words: list[str] = []
    for token in (*_tokens(body), "\n"):
        if token in ("\n", ";", "&", "|", "&&", "|&"):
            yield words
            words = []
        elif not token.startswith("#") and (words or token not in _KEYWORDS):
            plain = re.sub("""['"\\\\]""", "", token)
            plain = _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[0]), plain)[:10_000]
            if not words and (assignment := re.fullmatch(r"(\w+)(\+?)=(.*)", plain, re.DOTALL)):
                before = f"{variables.get(assignment[1], '')} " if assignment[2] else ""
                variables[assignment[1]] = before + assignment[3]
            else:
                words += plain.replace(";", " ").split()


def _start(words: list[str], launchers: set[str]) -> Start | None:
    names = [word if word.startswith("-") else posixpath.basename(word) for word in words]
    if not names or (names[0] in _RUNNERS and names[1:2] != ["run"]):
        return None
    launcher = next((name for name in names[:12] if name in launchers | _OF_OTHER_NODES), "")
    is_wrapped = _WRAPPERS.fullmatch(names[0]) or names[0] in _RUNNERS or names[0] == launcher
    first = names.index(launcher) + 1 if launcher else 0
    for index in range(first, len(names)) if is_wrapped else [0]:
        if program := _program(names[index:]):
            return Start(launcher if index else "", words[first:index], program, words[index + 1 :])
    if is_wrapped and launcher:
        return None if _LOOK_UPS.intersection(names) else Start(launcher, words[first:], "", [])
    is_unknown = is_wrapped or names[0].startswith("$") or names[0].endswith(".sh")
    return Start("", [], "", []) if is_unknown else None


def _program(names: list[str]) -> str:
    if re.fullmatch(r"python[\d.]*|\$\{?PYTHON\w*\}?", names[0]):
        rest = [name for name in names[1:] if name not in ("-u", "-m")]
        if not rest or rest[0] in ("-c", "-V", "--version", "pip", "venv"):
            return ""
        return found[1] if (found := _SPAWNERS.match(" ".join(rest))) else "python"
    if found := _SPAWNERS.match(" ".join(names)):
        return found[1]
    return "python" if names[0].endswith(".py") and not names[0].startswith("-") else ""
