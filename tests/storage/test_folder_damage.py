"""Whatever happens to a folder's ledger, its objects hit and its budget holds."""

import random
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
from folders import fill, ledger, name, names, open_folder, settle, stored, used
from stored import A, B, eventually, fetch_and_serve, read_object, stored_cache, write

OBJECTS, BUDGET = 100, 110 * 4096
NOISE = random.Random(0).randbytes(1 << 20)

# Another process does the damage, as closing a file would drop this one's SQLite locks on it.
DAMAGE = {
    "zeros": 'dd if=/dev/zero of="$0" bs=$(stat -c %s "$0") count=1 conv=notrunc status=none',
    "garbage": 'yes garbage | head -c $(stat -c %s "$0") | dd of="$0" conv=notrunc status=none',
    "emptied": 'truncate -s 0 "$0"',
    "halved": 'truncate -s $(($(stat -c %s "$0") / 2)) "$0"',
    "deleted": 'rm "$0"',
}


def path_of(folder, suffix=""):
    return folder / "hiradix" / f"ledger.sqlite{suffix}"


def damage(folder, suffix, how):
    subprocess.run(["bash", "-c", DAMAGE[how], path_of(folder, suffix)], check=True)


def assert_works(folder):
    """A start without a size finds every object, and evicts the oldest at the old budget."""
    with open_folder(folder) as store:
        settle(folder)
        assert all(store.exists(names(range(OBJECTS))))
        assert read_object(store, name(7)) == name(7).encode()
        fill(store, range(OBJECTS, OBJECTS + 20))
        assert stored(folder) == names(range(10, OBJECTS + 20))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A folder after a clean end, and one after a kill, which has left the log and its index."""
    clean, killed = tmp_path_factory.mktemp("clean"), tmp_path_factory.mktemp("killed")
    with open_folder(clean, size=1 << 30), open_folder(clean, size=BUDGET) as store:
        fill(store, range(OBJECTS))
        store.touch(names(range(OBJECTS)))
        subprocess.run(["cp", "-a", clean / "hiradix", killed], check=True)
    assert path_of(killed, "-wal").stat().st_size and not path_of(clean, "-wal").exists()
    return clean, killed


@pytest.mark.parametrize("filler", [bytes(4096), NOISE[:4096]], ids=["zeros", "noise"])
def test_a_start_with_any_page_damaged(sound, tmp_path, filler):
    pages = path_of(sound[0]).stat().st_size // 4096
    assert pages > 8
    for page in range(pages):
        with path_of(folder := shutil.copytree(sound[0], tmp_path / str(page))).open("r+b") as file:
            file.seek(4096 * page)
            file.write(filler)
        assert_works(folder)


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_a_start_with_any_file_damaged(sound, tmp_path, suffix, how):
    damage(folder := shutil.copytree(sound[1], tmp_path / "copy"), suffix, how)
    assert_works(folder)


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE totals SET bytes = 0",
        "UPDATE totals SET bytes = bytes * 1000",
        "UPDATE totals SET budget = 4096",
        "DELETE FROM totals",
        "DROP TABLE objects",
        "UPDATE objects SET bytes = 'many'",
        "UPDATE objects SET used = NULL",
        "INSERT INTO objects VALUES ('../../mine', 1 << 30, 0)",
        "INSERT INTO objects VALUES (CAST(x'ff' AS TEXT), 4096, 0)",
    ],
)
def test_a_start_with_rows_that_make_no_sense(sound, tmp_path, change):
    with ledger(folder := shutil.copytree(sound[0], tmp_path / "copy")) as rows:
        rows.execute(change)
    (folder / "mine").write_text("mine")
    assert_works(folder)
    assert (folder / "mine").exists()


def test_a_folder_that_has_its_budget_only_in_the_ledger_keeps_it(sound, tmp_path):
    folder = shutil.copytree(sound[0], tmp_path / "copy")
    (folder / "hiradix" / "budget").unlink()
    with open_folder(folder):
        damage(folder, "", "deleted")
    assert_works(folder)


def test_a_cache_hits_and_writes_through_it_without_an_error(tmp_path, caplog):
    write(tmp_path, A)
    damage(tmp_path, "", "garbage")
    with stored_cache(tmp_path) as cache:
        assert [fetch_and_serve(cache, tokens) for tokens in (A, B)] == [600, 0]
        cache.synchronize()
        assert cache.stats().storage_errors == cache.stats().storage_drops == 0
    assert "is damaged, and is rebuilt" in caplog.text


# For each line that it is sent, it writes the first number's object and reads the others'.
NEIGHBOUR = """
import sys
from folders import fill, name, names, open_folder
from stored import read_object
from hiradix._storage.stores import upkeep
upkeep._IDLE_SECONDS = 0.05
with open_folder(sys.argv[1]) as store:
    for line in sys.stdin:
        first, *others = map(int, line.split())
        fill(store, [first])
        print(all(read_object(store, n) == n.encode() for n in names(others)), end=" ")
        print(all(store.touch(names(others))), flush=True)
"""


@contextmanager
def neighbours(folder):
    here = Path(__file__).parent
    code = f"import sys; sys.path += {[str(here), str(here.parent)]}\n{NEIGHBOUR}"
    with ExitStack() as stack:
        command = [sys.executable, "-c", code, folder]
        both = [stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE)) for _ in range(2)]

        def ask(which, *numbers):
            both[which].stdin.write(" ".join(map(str, numbers)).encode() + b"\n")
            both[which].stdin.flush()
            return both[which].stdout.readline().split()

        yield ask
    assert [process.returncode for process in both] == [0, 0]


def test_processes_go_on_through_every_kind_of_damage(tmp_path):
    with open_folder(tmp_path, size=BUDGET) as store:
        fill(store, range(OBJECTS))
    numbers, kept = iter(range(OBJECTS, 10_000)), range(3)
    with neighbours(tmp_path) as ask:
        for suffix in ("", "-wal", "-shm"):
            for how in DAMAGE:
                assert [ask(n, next(numbers), *kept) for n in (0, 1)] == [[b"True"] * 2] * 2
                settle(tmp_path)
                damage(tmp_path, suffix, how)
                for turn in range(30):  # Enough for the log to go into the file.
                    assert ask(turn % 2, next(numbers), *kept) == [b"True"] * 2
        assert ask(0, last := next(numbers)) and ask(1, next(numbers), last) == [b"True"] * 2
        settle(tmp_path)
        eventually(lambda: used(tmp_path) == BUDGET)
