"""Wording for the counts of what was read, dropped and left unread."""

import os
from collections.abc import Iterable


def some_names(names: Iterable[str], most: int = 5) -> str:
    """Joins the first few names, and says how many more there are."""
    listed = list(names)
    if len(listed) <= most:
        return ", ".join(listed)
    return f"{', '.join(listed[:most])} and {len(listed) - most} more"


def counted(template: str, paths: Iterable[str]) -> list[str]:
    """Returns a list with one remark, or with none if there are no `paths`.

    The template's `{}` takes the number of paths, and the names of some of the files follow.
    """
    listed = list(paths)
    if not listed:
        return []
    names = (os.path.basename(path) for path in dict.fromkeys(listed))
    return [f"{template.replace('{}', str(len(listed)), 1)} ({some_names(names)})"]
