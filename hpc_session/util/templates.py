"""Fills in the shell and Python text in `hpc_session/templates/`.

`{{name}}` stands for a value, which the caller has quoted. Alone on a line, it stands for any number of whole lines.
A line that begins with `#:` is a remark on the template, and is left out.
"""

import re
from importlib.resources import files

_PLACEHOLDER = re.compile(r"^#:.*\n|^\{\{(?P<lines>\w+)\}\}\n|\{\{(?P<word>\w+)\}\}", re.MULTILINE)


def render(template: str, /, **values: object) -> str:
    """In one pass, so that a value is never taken for a placeholder."""

    def fill(found: re.Match[str]) -> str:
        if found["lines"]:
            text = str(values[found["lines"]])
            return text and text.removesuffix("\n") + "\n"
        return str(values[found["word"]]) if found["word"] else ""

    return _PLACEHOLDER.sub(fill, (files("hpc_session") / "templates" / template).read_text(encoding="utf-8"))
