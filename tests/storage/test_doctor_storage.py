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
def test_each_primary_of_a_cluster_is_tried_and_checked(tmp_path):
    with stores.cluster(tmp_path) as cluster:
        code, said = examine(cluster.url)
        assert code == 0 and "each of 3 servers" in said
        for node in cluster.nodes:
            assert stores.ask(node, "DBSIZE") == 0
            stores.ask(node, "CONFIG", "SET", "maxmemory", 0)
            code, said = examine(cluster.url)
            assert code == 1 and said.count("no memory") == said.count(f"{node.port} has no") == 1
            stores.ask(node, "CONFIG", "SET", "maxmemory", "256mb")
            stores.ask(node, "ACL", "SETUSER", "default", "-exists")
            code, said = examine(cluster.url)
            assert code == 1 and f"{node.port}: it answered" in said and "NOPERM" in said
            stores.ask(node, "ACL", "SETUSER", "default", "+exists")


@pytest.mark.stores
def test_a_user_without_info_passes_and_is_told_what_was_not_checked():
    user = ["--user", "kv", "on", ">word", "~hiradix:*", "+@all", "-@dangerous"]
    with stores.valkey(*user) as daemon:
        code, said = examine(f"valkey://kv:word@127.0.0.1:{daemon.port}")
    assert code == 0 and "came back" in said and "INFO" in said


@pytest.mark.stores
def test_mooncakes_ports_and_files_are_told_of_and_the_trial_leaves_no_file(tmp_path):
    with stores.mooncake(files=tmp_path) as master:
        code, said = examine(master.url)
    assert code == 0 and "every interface" in said and "cannot delete the files" in said
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.mark.stores
def test_a_mooncake_to_which_nobody_lends_memory():
    with stores.mooncake(memory=0) as master:
        code, said = examine(master.url)
    assert code == 1 and "no room" in said
