"""What is said of the items of a `map` that have no result."""

import reprlib
from collections import defaultdict
from collections.abc import Sequence

from hpc_session.errors import ItemError
from hpc_session.util.wording import count, name_ranks, span

_MOST_ERRORS, _MOST_TRACEBACKS, _LONGEST_SPAN = 12, 3, 100
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 100
_brief.maxdict = 12


def report(errors: Sequence[ItemError], total: int) -> str:
    """Equal errors are shown once, with the first of their items."""
    if not errors:
        return ""
    alike = defaultdict(list)
    for error in errors:
        alike[error.kind, error.traceback or error.summary].append(error)
    lines = [
        f"No result for {len(errors)} of {count(total, 'item')}."
        + " In the list, each such place holds an ItemError." * (len(errors) < total)
    ]
    for number, group in enumerate(list(alike.values())[:_MOST_ERRORS]):
        first, indices = group[0], span(error.index for error in group)
        indices = indices if len(indices) < _LONGEST_SPAN else f"{indices[:_LONGEST_SPAN].rpartition(',')[0]},..."
        item = _brief.repr(first.item)
        what = f"Items {indices}, the first of which is {item}" if len(group) > 1 else f"Item {indices}, {item}"
        ranks = {error.rank for error in group if error.rank is not None}
        lines.append(f"{what}{f', on {name_ranks(ranks)}' if ranks else ''}: {first.summary}")
        lines += [first.traceback] if first.traceback and number < _MOST_TRACEBACKS else []
    lines += [f"There are {len(alike) - _MOST_ERRORS} other errors."] * (len(alike) > _MOST_ERRORS)
    return "\n".join(lines)
