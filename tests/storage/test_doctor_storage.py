"""`hiradix doctor --storage`."""

import json

import pytest
import stores
import typer
from stored import files
from typer.testing import CliRunner

from hiradix._cli.doctor.command import doctor

app = typer.Typer()
app.command()(doctor)


def examine(url):
    result, table = (
        CliRunner().invoke(app, ["--storage", url, *more]) for more in (["--json"], [])
    )
    assert "s3cr" not in result.output + table.output and result.exit_code == table.exit_code
    findings = json.loads(result.stdout)["findings"]
    return result.exit_code, str([found for found in findings if found["name"] == "Storage"])


def test_a_sound_store_makes_the_round_trip(url):
    code, said = examine(url)
    assert code == 0 and "came back" in said
    assert "://" in url or not files(url)


def test_a_folder_that_cannot_be_made():
    code, said = examine(f"{__file__}/[bold]")
    assert code == 1 and "Not a directory" in said


@pytest.mark.stores
def test_what_is_wrong_with_a_valkey():
    with stores.valkey(memory=None) as daemon:
        code, said = examine(daemon.url)
        assert code == 1 and "no memory limit" in said and "allkeys-lru" in said
        code, said = examine(daemon.url.replace("word", "verb"))
        assert code == 1 and "invalid username-password" in said
    code, said = examine(daemon.url)
    assert code == 1 and "refused" in said


@pytest.mark.stores
def test_a_mooncake_to_which_nobody_lends_memory():
    with stores.mooncake(memory=0) as master:
        code, said = examine(master.url)
    assert code == 1 and "no room" in said
