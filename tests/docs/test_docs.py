"""The manual agrees with the product: its examples run, and its tables are complete."""

import re

import msgspec
import pytest
from harness import ROOT

import hpc_session
from hpc_session import snapshot
from hpc_session.protocol.request import flag
from hpc_session.settings import config
from hpc_session.settings.options import OPTIONS
from hpc_session.ui import parser

READMES = [ROOT / folder / "README.md" for folder in (".", "notebooks", "benchmarks")]
PAGES = {path: path.read_text() for path in [*ROOT.glob("docs/*.md"), *READMES]}
WALK_THROUGH = ROOT / "docs/a-days-work.md"


def page(name):
    return PAGES[ROOT / "docs" / f"{name}.md"]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_every_command_and_option_has_its_row():
    rows = dict(re.findall(r"^\| `(.+?)` \| (.+?) \|", page("commands").replace("\\|", "|"), re.MULTILINE))
    for name, command in parser.COMMANDS.items():
        where = {"magic": "notebook", "shell": "shell", None: "both"}[command.only]
        assert rows.pop(f"{name} {command.usage}".strip()) == where
    for key, option in OPTIONS.items():
        meaning = rows.pop(key if option.kind == "file only" else f"{flag(key)} {option.value}".strip())
        assert meaning.startswith("+") == (option.kind == "repeated")
    assert all(name.startswith("HPC_DDP_") for name in rows)


def test_every_public_name_and_key_is_described():
    methods = [name for name in vars(hpc_session.Session) if not name.startswith("_")]
    for name in {*hpc_session.__all__, *methods, *snapshot.Sample.__struct_fields__} - {"__version__"}:
        assert re.search(rf"`{name}[`(]", page("api")), name
    for kind in (snapshot.Snapshot, snapshot.RankStatus, snapshot.GpuStatus, snapshot.Finding):
        assert [field.name for field in msgspec.structs.fields(kind) if f"`{field.name}`" not in page("monitor")] == []


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_commands_configuration_and_links_are_valid(path):
    for program, line in re.findall(r"(?:^|`)(%hpc_ddp|hpc-ddp) ([a-z][^`\n]*)", PAGES[path], re.MULTILINE):
        if line != "class":  # named without its folder
            call = parser.parse(parser.split(line, {}), "shell" if program == "hpc-ddp" else "magic")
            config.resolve(call.options if call.name == "start" else {}, [])
    for text in blocks(PAGES[path], "toml"):
        file = config.parse_file(text.encode(), path.name)
        for profile in (None, *file.profiles):
            config.resolve({"profile": profile}, [file])
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[path]):
        linked = (path.parent / target).resolve() if target else path
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", PAGES.get(linked, ""), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


@pytest.mark.parametrize(
    "path", [path for path in PAGES if blocks(PAGES[path], "python") and path != WALK_THROUGH], ids=lambda p: p.name
)
def test_the_examples_run(place, path):
    place.configure("[defaults]\nrehearse = true")
    kernel = place.kernel()
    for cell in blocks(PAGES[path], "python"):
        kernel.ok(cell)


def cells_and_outputs(text):
    """Each Python block, with the text block that follows it, if there is one."""
    found = []
    for language, block in re.findall(r"^```(python|text)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            found.append((block, ""))
        else:
            found[-1] = (found[-1][0], block)
    return found


def without_what_varies(output):
    """Leaves out the session's and the host's name, losses, the score, and a cell's number."""
    return re.sub(r"ddp-[0-9a-f]{6}|(?<=gloo, on )\S+|\d+\.\d+|\d+(?= of 297)|(?<=cell )\d+", "_", output)


def type_into_the_debugger(kernel, cell, lines):
    """Returns the conversation, as the notebook shows it."""
    kernel.send(cell, allow_stdin=True)
    prompt = kernel.prompt()[0]["prompt"]
    conversation = ""
    for line in lines[:-1]:
        next_prompt, printed = kernel.type(line)
        conversation += f"{prompt}{line}\n{printed}"
        prompt = next_prompt
    assert kernel.finish(lines[-1]).status == "ok"
    return conversation + prompt + lines[-1]


def test_a_days_work_runs_and_prints_what_the_page_quotes(place):
    notebook = place.folder / "day.ipynb"
    notebook.touch()
    kernel = place.kernel(JPY_SESSION_NAME=str(notebook))
    for cell, quoted in cells_and_outputs(PAGES[WALK_THROUGH]):
        if "%hpc_ddp attach" in cell:
            kernel.restart()
        if cell.startswith("%debug"):
            output = type_into_the_debugger(kernel, cell, re.findall(r"ipdb> (.*)", quoted))
        elif quoted.startswith("CellError"):
            output = kernel.fails(cell)
        else:
            output = kernel.ok(re.sub(r"--gpus \d+", "--cpu-ranks 2", cell)).text
        for line in quoted.splitlines():
            assert without_what_varies(line.removesuffix("...")) in without_what_varies(output)
    for name in ("last.pt", "digits.pt", "train.py", "train.sh"):
        assert (place.folder / name).exists()
