"""Reads the limits that Linux's control groups, version 1 or 2, put on this process, as a container's do."""

import math
import os
from functools import cache
from typing import NamedTuple

_PROCESS = "/proc/self"
# Version 1 spells "no limit" as a number near 2**63.
_UNLIMITED_FROM = 1 << 62
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


class MemoryLimit(NamedTuple):
    """The limit of one group, which all the processes in and below that group share."""

    nbytes: int
    folder: str

    def free(self) -> int:
        """Returns the bytes that are not in use. Cached files count as free, since the kernel drops them at need."""
        usage = _numbers(self.folder, "memory.current") or _numbers(self.folder, "memory.usage_in_bytes") or [0]
        counts = _statistics(self.folder)
        cached = sum(counts.get(f"total_{name}", counts.get(name, 0)) for name in _RECLAIMABLE)
        return self.nbytes - max(usage[0] - cached, 0)


@cache
def memory_limits() -> list[MemoryLimit]:
    """Returns the limit of each group around this process that has one."""
    found = []
    for folder in _folders("memory"):
        limits = [n for name in ("max", "high", "limit_in_bytes") for n in _numbers(folder, f"memory.{name}")]
        # Only here does version 1 show the limits of the groups above a container's own.
        limits.append(_statistics(folder).get("hierarchical_memory_limit", _UNLIMITED_FROM))
        if min(limits) < _UNLIMITED_FROM:
            found.append(MemoryLimit(min(limits), folder))
    return found


@cache
def cpu_quota() -> float:
    """Returns how many cores' worth of time the tightest group allows, or infinity."""
    least = math.inf
    for folder in _folders("cpu"):
        match _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota and period:
                least = min(least, quota / period)
    return least


def _folders(controller: str) -> list[str]:
    """Returns the folders of this process's group and of each visible group above it."""
    groups = [line.split(":", 2)[1:] for line in _text(_PROCESS, "cgroup").split("\n") if line]
    version_1 = [path for controllers, path in groups if controller in controllers.split(",")]
    paths = version_1 or [path for controllers, path in groups if not controllers]
    folders = []
    for line in _text(_PROCESS, "mountinfo").splitlines() if paths else []:
        if (" - cgroup " if version_1 else " - cgroup2 ") not in line:
            continue
        fields = line.split(" ")
        if version_1 and controller not in fields[-1].split(","):
            continue
        root, mount = map(_unescaped, fields[3:5])
        top, own = ([name for name in path.split("/") if name] for path in (root, paths[0]))
        # A container may see its own group at the top of the mount, under a path that does not lead there.
        below = own[len(top) :] if own[: len(top)] == top and ".." not in own[len(top) :] else []
        folders += [os.path.join(mount, *below[:depth]) for depth in range(len(below) + 1)]
    return folders


def _unescaped(path: str) -> str:
    """Undoes the table of mounts' escapes: a backslash and three octal digits for a space and the like."""
    first, *others = path.split("\\")
    return first + "".join(chr(int(part[:3], 8)) + part[3:] for part in others)


def _text(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:  # each version has only some of these files, and other systems have none
        return ""


def _numbers(folder: str, *names: str) -> list[int]:
    """Returns the whole numbers in these files. That leaves out `max` and `-1`, which mean no limit."""
    return [int(word) for name in names for word in _text(folder, name).split() if word.isdecimal()]


def _statistics(folder: str) -> dict[str, int]:
    words = _text(folder, "memory.stat").split()
    return {name: int(count) for name, count in zip(words[::2], words[1::2], strict=False) if count.isdecimal()}
