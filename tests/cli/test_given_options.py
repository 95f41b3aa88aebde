"""The doctor must not record an option that the user has set as the server's own choice."""

import pytest

from hiradix._cli.doctor.given_options import given_options
from hiradix.integrations._releases.surface import Surface
from hiradix.integrations.vllm._releases import SERVER

KNOWN = Surface.load(SERVER.surface_file(SERVER.releases[-1]))
OPTION, FLAG = "CacheConfig.rotate_keys", "--kv-spin"
SET_BY_THE_SERVER = {"CacheConfig.block_size_limit", "CacheConfig.kv_cache_dtype_of_drafts"}


def given(line):
    return given_options(line.split(), {OPTION, *SET_BY_THE_SERVER}, {FLAG}, KNOWN)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("--rotate-keys", OPTION),
        ("--no-rotate_keys", OPTION),
        ("--rotate=1", OPTION),
        ("--cache-config.rotate_keys 1", OPTION),
        ('--cache-config {"rotate_keys":true}', OPTION),
        ("--kv-spin", FLAG),
        ("--no-kv-spin", FLAG),
        ("--kv_spin=2", FLAG),
        ("--kv-sp", FLAG),
    ],
)
def test_each_spelling_is_named(line, named):
    assert given(f"--block-size 16 {line}") == [named]


def test_a_file_of_flags_counts(tmp_path):
    (file := tmp_path / "flags.yaml").write_text("kv-spin: true\n")
    assert given(f"--config {file}") == [FLAG]


def test_a_known_flag_is_no_abbreviation():
    assert given("--block-size 16 --kv-cache-dtype fp8") == []


def test_an_abbreviation_counts_only_if_an_unknown_option_has_changed():
    assert given_options(["--host", "127.0.0.1"], set(), {"--host-cache"}, KNOWN) == []
