"""Chooses members by `--include` and `--exclude`, and matches those of several checkpoints by name."""

import fnmatch
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tilecli.checkpoints.reading import Checkpoint
from tilecli.errors import InputError
from tilecli.files.layout import listing


class Patterns(NamedTuple):
    """A member is selected if it matches any of `include`, or that is empty, and none of `exclude`."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.include or self.exclude)

    def select(self, names: Collection[str]) -> list[str]:
        """Returns the selected names, in their order."""
        included = filter(_matcher(self.include), names) if self.include else names
        is_excluded = _matcher(self.exclude)
        return [name for name in included if not is_excluded(name)] if self.exclude else list(included)

    def require_matches(self, names: Collection[str], candidates: Collection[str], kind: str = "member") -> None:
        """Refuses a pattern that matches nothing, as it is a slip. `--include` must match one of the `candidates`."""
        for option, patterns, among in (("--include", self.include, candidates), ("--exclude", self.exclude, names)):
            for pattern in patterns:
                if not any(map(_matcher([pattern]), among)):
                    what = kind if among is candidates else "member"
                    raise InputError(f"`{pattern}` matches no {what}", _hint(pattern, among), option)
        if not self.select(candidates):
            message = f"--exclude leaves no {kind}" if candidates else f"it has no {kind}"
            raise InputError(message, f"the members are {listing(names)}")


def require_no_patterns(patterns: Patterns) -> None:
    """Refuses patterns in a job that has no checkpoint."""
    if patterns:
        hint = "leave it out, or give a whole archive or a model's folder"
        option = "--include" if patterns.include else "--exclude"
        raise InputError("it selects among a checkpoint's members, and no operand is a checkpoint", hint, option)


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """A pattern also matches the name that it spells, brackets and all."""
    return re.compile("|".join(rf"{fnmatch.translate(each)}|{re.escape(each)}\Z" for each in patterns)).match


def _hint(pattern: str, names: Collection[str]) -> str:
    if any(map(_matcher([wider := f"*{pattern.strip('*')}*"]), names)):
        return f"a pattern must match a whole name; did you mean '{wider}'?"
    if "," in pattern:
        return "give the option once for each pattern"
    return f"the names are {listing(names)}"


def require_same_names(checkpoints: Sequence[Checkpoint], patterns: Patterns) -> None:
    """Refuses checkpoints unless each has every selected member of the others."""
    first, *others = checkpoints
    for other in others:
        for having, lacking in ((first, other), (other, first)):
            if missing := patterns.select([name for name in having.members if name not in lacking.members]):
                message = f"it lacks {listing(missing)}, which {having.path} has"
                hint = "checkpoints meet by their members' names; leave members out with --exclude"
                if len(lacking.members) == 1:
                    hint += f", or use one array for all, as in `{lacking.path}:{next(iter(lacking.members))}`"
                raise InputError(message, hint, lacking.path)
