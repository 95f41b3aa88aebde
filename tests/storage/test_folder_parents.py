"""Nobody else may be able to put a store of their own in a folder's place."""

import os
import pwd
import shutil
import stat
import subprocess

import pytest
from stored import A, fetch_and_serve, files, stored_cache, write

from hiradix import StorageError
from hiradix._storage.store import StoreSettings
from hiradix._storage.stores import private_folder
from hiradix._storage.stores.folder import Folder

STRANGER = 54321


def made(path, mode):
    path.mkdir(parents=True)
    path.chmod(mode)
    return path


def refusal(path):
    """Why a store cannot be there, or nothing."""
    try:
        Folder(StoreSettings(str(path)))
    except StorageError as error:
        return str(error)
    return ""


@pytest.fixture
def pretend(monkeypatch):
    """Shows a path with another owner or group, as only root could really give it one."""
    shown, lstat = {}, private_folder.Path.lstat

    def pretended(path):
        fields = list(lstat(path))
        for index, value in shown.get(path, {}).items():
            fields[index] = value
        return os.stat_result(fields)

    monkeypatch.setattr(private_folder.Path, "lstat", pretended)
    return lambda path, field, value: shown.setdefault(path, {}).update({field: value})


@pytest.mark.parametrize("below", ["", "mine", "mine/deeper"])
def test_a_parent_that_everybody_can_write_to_must_be_sticky(tmp_path, below):
    parent = made(tmp_path / "open", 0o777)
    with pytest.raises(StorageError, match=r"other users can write to .*open'.* chmod \+t"):
        stored_cache(parent / below)
    assert not list(parent.iterdir())
    parent.chmod(0o1777)
    assert not refusal(parent / below)


def test_a_group_may_write_only_if_nobody_else_is_in_it(tmp_path, pretend):
    parent = made(tmp_path / "shared", 0o2775)
    pretend(parent, stat.ST_GID, STRANGER)  # Like the fsGroup of a pod, it has no members.
    assert not refusal(parent)
    trusted = private_folder._trusted_users()
    other = next(user for user in pwd.getpwall() if user.pw_uid not in trusted and user.pw_gid)
    pretend(parent, stat.ST_GID, other.pw_gid)
    assert "other users can write" in refusal(parent)


@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_a_parent_of_another_user_is_refused(tmp_path, pretend, mode):
    pretend(parent := made(tmp_path / "theirs", mode), stat.ST_UID, STRANGER)
    assert "theirs' belongs to another user" in refusal(parent / "mine")


def test_links_are_followed_and_both_of_their_ends_are_checked(tmp_path, pretend):
    made(tmp_path / "disk" / "kv", 0o755)
    (link := made(tmp_path / "sticky", 0o1777) / "link").symlink_to("../disk/kv")
    write(link / "new", A)
    assert files(tmp_path / "disk" / "kv" / "new")
    (tmp_path / "disk").chmod(0o777)
    assert "can write to" in refusal(link) and "disk'" in refusal(link / ".." / "beside")
    (tmp_path / "disk").chmod(0o755)
    pretend(link, stat.ST_UID, STRANGER)
    assert "link' belongs to another user" in refusal(link)


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert "Too many levels" in refusal(tmp_path / "loop")


@pytest.mark.parametrize("name", ["hiradix", "hiradix/objects"])
def test_its_own_folders_must_not_be_links(tmp_path, name):
    target, link = made(tmp_path / "target", 0o755), tmp_path / name
    link.parent.mkdir(0o700, exist_ok=True)
    link.symlink_to(target)
    assert "is a symbolic link" in refusal(tmp_path)
    assert stat.S_IMODE(target.stat().st_mode) == 0o755 and not list(target.iterdir())


def test_a_store_that_is_put_in_the_place_of_a_deleted_one_is_not_read(tmp_path):
    write(place := tmp_path / "kv", A)
    shutil.copytree(place, tmp_path / "theirs")
    with stored_cache(place) as cache:
        store = cache._context.runtime.storage.store
        store.exists = lambda names: [(place / "hiradix/objects" / n).exists() for n in names]
        place.rename(tmp_path / "deleted")
        (tmp_path / "theirs").rename(place).chmod(0o777)
        assert fetch_and_serve(cache, A) == 0


@pytest.mark.stores
@pytest.mark.parametrize(
    ("source", "mode", "owner", "usable"),
    [
        ("home/kv", 0o755, STRANGER, True),
        ("pods/1/volumes/kubernetes.io~empty-dir/kv", 0o777, 0, True),
        ("scratch", 0o777, 0, False),
    ],
)
def test_a_volume_of_a_container(tmp_path, pretend, source, mode, owner, usable):
    volume = made(tmp_path / "the volume", 0o755)
    subprocess.run(["mount", "--bind", made(tmp_path / source, mode), volume], check=True)
    try:
        pretend(volume, stat.ST_UID, owner)
        assert (not refusal(volume / "kv")) == usable
    finally:
        subprocess.run(["umount", "--lazy", volume], check=True)
