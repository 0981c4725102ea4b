"""The `hpc-ddp` command."""

import os
import shutil
import sys
from pathlib import Path

from hpc_session import __version__
from hpc_session.errors import HpcSessionError
from hpc_session.ui import parser, shared_commands
from hpc_session.ui.parser import Invocation


def main() -> int:
    try:
        _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except HpcSessionError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(interrupt, file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return 0


def _dispatch(words: list[str]) -> None:
    if words[:1] == ["--version"]:
        return print(f"hpc-ddp {__version__}")
    call = parser.parse(words, "shell")
    # Imported here, so that `status` stays quick.
    match call.name:
        case "help":
            print(parser.help_text("shell"))
        case "monitor":
            from hpc_session.ui.terminal import monitor

            monitor(shared_commands.target(call, None))
        case "class":
            from hpc_session.ui.classroom import show

            show(Path(call.arguments[0]).expanduser(), once="once" in call.options)
        case "demo":
            from hpc_session.ui.demo import demo

            demo(call.options)
        case "tutorial":
            _copy_course(call)
        case _:
            shared_commands.perform(call)


def _copy_course(call: Invocation) -> None:
    package, target = Path(__file__).parents[1], Path(call.arguments[0]).expanduser()
    source = package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    try:
        target.mkdir(parents=True, exist_ok=True)
        for path in sorted(filter(Path.is_file, source.iterdir())):
            if os.path.lexists(copy := target / path.name):
                print(f"kept    {copy}")
            else:
                shutil.copyfile(path, copy)
                print(f"copied  {copy}")
    except OSError as error:
        raise HpcSessionError(f"Cannot copy to {target}: {error.strerror}. Choose another folder.", "file") from None
    print(f"Start with {target / 'README.md'}.")
