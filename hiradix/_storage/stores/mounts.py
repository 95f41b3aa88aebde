"""The table of mounts, and which of them several machines share."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

_TABLE = Path("/proc/self/mountinfo")
_SHARED = re.compile(
    r"(fuse\.)?(nfs4?|cifs|smb3|smbfs|lustre|ceph|cephfs|gpfs|beegfs|glusterfs|wekafs|panfs|afs"
    r"|gfs2|ocfs2|pvfs2|daos|dfuse|juicefs|mfs|moosefs|lizardfs|quobyte|seaweedfs|hf3fs|alluxio"
    r"|sshfs|rclone|s3fs|goofys|geesefs|mountpoint-s3|gcsfuse|blobfuse2?)(-fuse)?",
    re.I,
)


class Mount(NamedTuple):
    place: Path
    folder: str
    """The path of the mounted folder on its own file system."""
    kind: str


def mounts() -> list[Mount]:
    try:
        table = os.fsdecode(_TABLE.read_bytes())
    except OSError:
        return []
    return [_mount(line.split(" ")) for line in table.split("\n") if line]


def shared_kind(path: Path) -> str | None:
    """The kind of the path's file system, if it is one that machines share."""
    real = Path(os.path.realpath(path))
    # Of two mounts in one place, the later hides the earlier.
    kinds = {mount.place: mount.kind for mount in mounts()}
    kind = next((kinds[place] for place in (real, *real.parents) if place in kinds), "")
    return kind if _SHARED.fullmatch(kind) else None


def _mount(fields: list[str]) -> Mount:
    kind, source = fields[fields.index("-", 6) + 1 :][:2]
    place = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[4])
    # A FUSE program that gives no subtype has its name as the source.
    return Mount(Path(place), fields[3], f"fuse.{source}" if kind == "fuse" else kind)
