"""Makes a folder that no other user can open, or replace by one of their own.

Whoever can rename a folder or a link on the way to a store can put their objects in its place, and
so choose a model's answers. Every step of the path is therefore checked, as ssh does for its keys.
"""

from __future__ import annotations

import errno
import grp
import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

from hiradix._storage.stores.mounts import mounts

_MOST_LINKS = 40  # As in Linux.
_POD_VOLUME = "/volumes/kubernetes.io~empty-dir/"


def make_private(folder: Path) -> None:
    """Make the folder and its parents, or raise `OSError`. The path is absolute."""
    _walk_to(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
    if stat.S_ISLNK((found := folder.lstat()).st_mode):
        raise PermissionError(f"{str(folder)!r} is a symbolic link: name the real place instead")
    if found.st_uid != os.geteuid():
        raise PermissionError(f"{str(folder)!r} belongs to another user")
    folder.chmod(0o700)


def _walk_to(folder: Path) -> None:
    """Follow the path as the kernel does, make what is missing, and check each step."""
    users = _trusted_users()
    volumes = {mount.place: mount.folder for mount in mounts() if mount.folder != "/"}
    here, steps, links = Path(), list(folder.parts), 0
    while steps:
        step = here.parent if (name := steps.pop(0)) == ".." else here / name
        if not os.path.lexists(step):
            step.mkdir(0o700, exist_ok=True)
        found = step.lstat()
        if step in volumes:  # Whoever started the container has chosen this folder's owner.
            users.add(found.st_uid)
        if found.st_uid not in users:
            raise PermissionError(
                f"{str(step)!r} belongs to another user, who could replace the store: "
                "choose a place whose folders all belong to you or to root"
            )
        if stat.S_ISLNK(found.st_mode):
            if (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(folder))
            steps[:0] = step.readlink().parts
            continue
        # Kubernetes opens an emptyDir to everybody, but only its own pod can reach it.
        if _others_can_rename_in(step, found, users) and _POD_VOLUME not in volumes.get(step, ""):
            raise PermissionError(
                f"other users can write to {str(step)!r}, and so could replace the store: "
                "run chmod +t or chmod go-w on that folder"
            )
        here = step


def _others_can_rename_in(folder: Path, found: os.stat_result, users: set[int]) -> bool:
    if found.st_mode & stat.S_ISVTX or not stat.S_ISDIR(found.st_mode):
        return False
    if found.st_mode & stat.S_IWOTH:
        return True
    if not found.st_mode & stat.S_IWGRP:
        return False
    with suppress(OSError):  # With an ACL, the group's bits stand for every user that it names.
        if "system.posix_acl_access" in os.listxattr(folder):
            return True
    return found.st_gid != 0 and not _members(found.st_gid) <= users


def _members(group: int) -> set[int]:
    """The users in a group. A user's own group has only that user, and a volume's often none."""
    members = {user.pw_uid for user in pwd.getpwall() if user.pw_gid == group}
    names: list[str] = []
    with suppress(KeyError):
        names = grp.getgrgid(group).gr_mem
    for name in names:
        with suppress(KeyError):
            members.add(pwd.getpwnam(name).pw_uid)
    return members


def _trusted_users() -> set[int]:
    users = {0, os.geteuid()}
    with suppress(OSError):
        # In a user namespace, what belongs to the machine's root shows a stand-in as its owner.
        if Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]:
            users.add(int(Path("/proc/sys/kernel/overflowuid").read_text()))
    return users
