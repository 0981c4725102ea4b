"""The manual agrees with the product: its examples run, and its tables are complete."""

import re

import msgspec
import pytest
from harness import ROOT

import hpc_session
from hpc_session import snapshot
from hpc_session.settings import config
from hpc_session.settings.options import OPTIONS
from hpc_session.settings.request import flag
from hpc_session.ui import parser

PAGES = {path: path.read_text() for path in [*ROOT.glob("docs/*.md"), ROOT / "README.md", ROOT / "notebooks/README.md"]}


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


@pytest.mark.parametrize("path", [path for path, text in PAGES.items() if blocks(text, "python")], ids=lambda p: p.name)
def test_the_examples_run(place, path):
    place.configure("[defaults]\nrehearse = true")
    kernel = place.kernel()
    for cell in blocks(PAGES[path], "python"):
        kernel.ok(cell)
