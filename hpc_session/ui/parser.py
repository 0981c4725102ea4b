"""One parser for the magic and the shell command."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hpc_session.errors import HpcSessionError, nearest
from hpc_session.protocol.request import CHANGEABLE, flag
from hpc_session.settings.options import ALIASES, DEVICES, OPTIONS, SCHEDULER_CHOICES

Where = Literal["magic", "shell"]
MAX_LINE = 100_000


@dataclass(frozen=True)
class Command:
    usage: str
    help: str
    only: Where | None = None
    options: Mapping[str, bool] = field(default_factory=dict)  # whether each takes a value
    arguments: tuple[int, int] = (0, 1)  # fewest and most


_START = {key: bool(option.value) for key, option in OPTIONS.items() if option.kind != "file only"}
_START |= dict.fromkeys(ALIASES, True)
COMMANDS = {
    "start": Command(
        "[OPTION...]", "allocate, start and verify the ranks, and show the monitor", "magic", _START, (0, 0)
    ),
    "status": Command("[NAME] [--json]", "the session and its ranks, as a table", None, {"json": False}),
    "monitor": Command("[NAME]", "the live view"),
    "logs": Command(
        "[NAME] [--rank N] [-f]", "the end of the logs; -f follows the output", None, {"rank": True, "follow": False}
    ),
    "wait": Command("[NAME]", "follow the running cell, or show the last one's end"),
    "peek": Command("EXPR [--rank N|all]", "a value, also while a cell runs", None, {"rank": True}, (1, 2)),
    "profile": Command(
        "[NAME] [--seconds N] [--trace FILE]",
        "where the running cell's time goes",
        None,
        {"seconds": True, "trace": True},
    ),
    "debug": Command("[--rank N]", "open a debugger where the last cell failed", "magic", {"rank": True}, (0, 0)),
    "stacks": Command("[NAME]", "where each rank is now"),
    "check": Command("", "load each GPU in turn; measure speed and bandwidth", "magic", {}, (0, 0)),
    "auto": Command("on|off", "send plain cells to the ranks; %%local stays in the notebook", "magic", {}, (1, 1)),
    "push": Command("NAME...", "copy variables to every rank", "magic", {}, (1, MAX_LINE)),
    "pull": Command(
        "NAME... [--rank N|all] [--gather]",
        "copy variables from rank 0; --gather joins shards",
        "magic",
        {"rank": True, "gather": False},
        (1, MAX_LINE),
    ),
    "compare": Command("[NAME...]", "say whether variables are equal on all ranks", "magic", {}, (0, MAX_LINE)),
    "sync": Command(
        "NAME... [--from N]", "copy variables from rank 0 to the others", "magic", {"from": True}, (1, MAX_LINE)
    ),
    "run": Command(
        "[-i] [--fresh] SCRIPT|-m MODULE [ARG...]", "run a script written for torchrun", "magic", {"fresh": False}
    ),
    "export": Command(
        "[NOTEBOOK.ipynb] FILE.py [--force] [OPTION...]",
        "write the rank cells as a script and a batch job",
        None,
        {"force": False} | _START,
        (1, 2),
    ),
    "interrupt": Command("[NAME]", "interrupt the running cell"),
    "restart": Command("[NAME]", "fresh ranks in the same allocation"),
    "list": Command("[--json]", "your sessions", None, {"json": False}, (0, 0)),
    "attach": Command("[NAME]", "get a session back, with its variables", "magic"),
    "set": Command("[NAME] [OPTION...]", "change a session's timeouts", None, dict.fromkeys(CHANGEABLE, True)),
    "stop": Command("[NAME|--all] [--now]", "end a session and give its GPUs back", None, {"all": False, "now": False}),
    "doctor": Command(
        "[--job FILE] [--profile NAME] [--probe [OPTION...]]",
        "check this machine, or a batch script; --probe tries the site with a tiny job",
        None,
        {"job": True, "probe": False} | {key: _START[key] for key in _START.keys() - {"auto", "no_wait", "dry_run"}},
        (0, 0),
    ),
    "demo": Command("[OPTION...]", "train a small model with DDP on this machine", "shell", _START, (0, 0)),
    "tutorial": Command("DIR", "copy the course's notebooks into a folder", "shell", {}, (1, 1)),
    "class": Command("DIR [--once]", "a live table of students' sessions", "shell", {"once": False}, (1, 1)),
}
CELL = Command(
    "[--ranks 0,2-3] [--show all|0|...] [--background|--before-end|--profile [--trace FILE]]",
    "",
    "magic",
    {"ranks": True, "show": True, "background": False, "before_end": False, "profile": False, "trace": True},
    (0, 0),
)
RUN_HELP = f"""Usage: %hpc_ddp run {COMMANDS["run"].usage}

Runs a script on the ranks as torchrun would: with its current code, in the notebook's folder, and with nothing left
from an earlier run. All that follows the script's name is passed to it, so `run train.py --help` shows its own help.

  -m MODULE  run a module, as `python -m` does
  -i         run among the rank cells' variables, and keep the script's own
  --fresh    restart the ranks first, which loses their variables"""
_RUN_SWITCHES = {
    "-m": "module",
    "--module": "module",
    "-i": "interactive",
    "--fresh": "fresh",
    "-h": "help",
    "--help": "help",
}
PROGRAM = {"magic": "%hpc_ddp", "shell": "hpc-ddp"}


@dataclass
class Call:
    name: str
    arguments: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def first(self) -> str | None:
        return self.arguments[0] if self.arguments else None


def commands(where: Where) -> dict[str, Command]:
    return {name: command for name, command in COMMANDS.items() if command.only in (None, where)}


def parse(words: Sequence[str], where: Where) -> Call:
    if not words or words[0] == "help" or (words[0] != "run" and {"-h", "--help"} & set(words[:2])):
        return Call("help")
    name, known = words[0], commands(where)
    if name in COMMANDS and name not in known:
        other = PROGRAM["shell" if where == "magic" else "magic"]
        raise HpcSessionError(
            f"{name} belongs in a {'terminal' if where == 'magic' else 'notebook'}: `{other} {name}`."
        )
    if name not in known:
        raise HpcSessionError(f"Unknown command {name[:100]}.{nearest(name, known)} The commands: {', '.join(known)}.")
    if name == "run":
        return _parse_run(list(words[1:]))
    return parse_options(Call(name), known[name], words[1:], f"{PROGRAM[where]} {name}")


def _parse_run(words: list[str]) -> Call:
    """As for Python, our options end at the script's name."""
    call, usage = Call("run"), f"Usage: %hpc_ddp run {COMMANDS['run'].usage}"
    while words and words[0].startswith(("-", "\u2013", "\u2014")) and not words[0].endswith(".py"):
        if (word := re.sub("^[\u2013\u2014]", "--", words.pop(0))) not in _RUN_SWITCHES:
            raise HpcSessionError(
                f"Unknown option {word[:100]}.{nearest(word, _RUN_SWITCHES)} The script's own go after its name, and "
                f"torchrun's aren't needed. {usage}"
            )
        call.options[_RUN_SWITCHES[word]] = True
    if not words and "help" not in call.options:
        raise HpcSessionError(usage)
    call.arguments = words
    return call


def parse_magic(line: str, variables: dict[str, Any]) -> Call:
    """What follows `peek` is Python, which a shell's rules would spoil."""
    if not (match := re.fullmatch(r"\s*peek\s+(?!--help\s*$)(\S.*)", line, re.DOTALL)):
        return parse(split(line, variables), "magic")
    option = re.search(r"^--rank[ =]+\S+\s|\s--rank[ =]+\S+(?=\s*(#.*)?$)", match[1])
    call = parse(["peek", "EXPR", *split(option[0] if option else "", variables)], "magic")
    call.arguments = [match[1].replace(option[0], " ") if option else match[1]]
    return call


def parse_options(call: Call, command: Command, words: Sequence[str], program: str) -> Call:
    rest = list(words)
    while rest:
        word = rest.pop(0)
        # Slides and word processors turn two hyphens into a dash.
        match = re.fullmatch("(?:--?|[\u2013\u2014])([A-Za-z][\\w-]*)(?:=(.*))?", word, re.DOTALL)
        if not match:
            call.arguments.append(word)
            continue
        key, value = match[1].lower().replace("-", "_"), match[2]
        key = "follow" if (key, call.name) == ("f", "logs") else key
        if key not in command.options:
            hint = nearest(flag(key), map(flag, command.options)) or f" Usage: {program} {command.usage}"
            raise HpcSessionError(f"Unknown option {word.partition('=')[0][:100]}.{hint}")
        if value is not None and not command.options[key] and key not in OPTIONS:  # `--all=no` must not mean `--all`
            raise HpcSessionError(f"{flag(key)} takes no value. Write it alone, or leave it out.")
        if value is None and command.options[key]:
            if not rest or (rest[0].startswith("--") and key != "extra"):
                raise HpcSessionError(f"{flag(key)} needs a value. `{PROGRAM['magic']}?` shows examples.")
            value = rest.pop(0)
        if key in OPTIONS and OPTIONS[key].kind == "repeated":
            call.options.setdefault(key, []).append(value)
        elif call.options.setdefault(key, True if value is None else value) != (True if value is None else value):
            raise HpcSessionError(f"{flag(key)} is given twice, with different values. Keep one.")
    fewest, most = command.arguments
    if not fewest <= len(call.arguments) <= most:
        surplus = "".join(f"Did not expect {w[:100]!r}; quote a value with spaces. " for w in call.arguments[most:][:1])
        raise HpcSessionError(f"{surplus}Usage: {program} {command.usage}")
    return call


_PIECE = re.compile(r"""\s+|'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$?\{[^{}]*\}|\$\$|\$\w+|[^\s'"]""", re.DOTALL)
_SUBSTITUTION = re.compile(r"\\([\\\"$])|\$?\{[^{}]*\}|\$\$|\$\w+")


def split(line: str, variables: dict[str, Any]) -> list[str]:
    """Words as a shell finds them. `$n` and `{n}` take the notebook's values, which are never split or reread."""
    if len(line) > MAX_LINE:
        raise HpcSessionError(f"This line has over {MAX_LINE} characters. Put long settings into a profile.")
    words: list[str] = []
    position, in_word = 0, False
    while position < len(line) and (in_word or line[position] != "#"):
        if not (match := _PIECE.match(line, position)):
            raise HpcSessionError(f"A quote is not closed in: {line[position:][:100]}")
        piece, position = match[0], match.end()
        if piece.isspace():
            in_word = False
            continue
        if piece[0] == '"':
            text = _SUBSTITUTION.sub(lambda inner: inner[1] or _value(inner[0], variables), piece[1:-1])
        else:
            text = piece[1:-1] if piece[0] == "'" else piece[-1] if piece[0] == "\\" else _value(piece, variables)
        is_value = bool(words) and words[-1].startswith("-") and "=" not in words[-1]
        if in_word:
            words[-1] += text
        elif piece[0] in "${" and text.startswith("--") and not is_value:  # a variable that holds several options
            words += split(text, {})
        else:
            words.append(text)
        in_word = True
    return words


def _value(piece: str, variables: dict[str, Any]) -> str:
    """What the notebook doesn't define is left for the node's shell."""
    if piece == "$$":
        return "$"
    if piece[0] == "$" and piece[1:] in variables:
        return str(variables[piece[1:]])
    if piece[0] == "{" and len(piece) > 2:
        try:
            return str(eval(piece[1:-1], variables))
        except Exception:
            return piece
    return piece


def help_text(where: Where) -> str:
    lines = [f"{PROGRAM[where]} COMMAND", ""]
    lines += [f"  {f'{name} {c.usage}':<38} {c.help}" for name, c in commands(where).items()]
    if where == "shell":
        return "\n".join([*lines, "", "Without a name, a command means the only live session."])
    lines += ["", "Options of start:"]
    lines += [f"  {f'{flag(key)} {o.value}':<26} {o.help}" for key, o in OPTIONS.items() if key in _START]
    lines += ["", f"%%ddp {CELL.usage} runs a cell on the ranks."]
    return "\n".join([*lines, "Example: %hpc_ddp start --gpus 8 --time 2h"])


def completions(words: Sequence[str]) -> list[str]:
    """What may follow the complete words after `%hpc_ddp`."""
    if not words:
        return list(commands("magic"))
    if words[-1] == "--scheduler":
        return list(SCHEDULER_CHOICES)
    if words[-1] == "--device":
        return list(DEVICES)
    if words[0] == "auto":
        return ["on", "off"]
    return [flag(key) for key in COMMANDS[words[0]].options] if words[0] in COMMANDS else []
