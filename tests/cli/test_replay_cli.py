import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from replaying import header
from typer.testing import CliRunner

from hiradix import InvalidArgumentError, UnsupportedError
from hiradix._cli.app import app

SAMPLE = Path(__file__).parents[2] / "examples" / "sample_trace.jsonl"


def run(*options, trace=SAMPLE):
    arguments = ["replay", trace, "--limit", "40", *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def report(*options):
    return json.loads(run("--json", *options).stdout)


def test_the_command_prints_json_and_progress_apart_and_loads_no_torch():
    program = "import sys; sys.modules['torch'] = None; from hiradix._cli import main; main()"
    options = (
        "--block-size 512 --layers 1:5 --window 1024 --page-size 64 --device-full 1048576 "
        "--device-swa 262144 --host-ratio 4 --limit 40 --json"
    )
    command = [sys.executable, "-c", program, "replay", SAMPLE, *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    result = json.loads(done.stdout)
    lengths = [json.loads(line)["input_length"] for line in SAMPLE.read_text().splitlines()]
    assert "40/40" in done.stderr
    assert (result["requests"], result["prompt_tokens"]) == (40, sum(lengths[:40]))
    assert (result["device_bytes"], result["host_bytes"]) == (9 << 30, 36 << 30)
    assert result["us_per_request"] > 0
    assert report() | {"us_per_request": 0} == result | {"us_per_request": 0}  # The defaults.


def test_packing_is_assumed_only_when_asked_for():
    options = ("--device-full", 8192, "--host-ratio", 0.5)
    raw, packed = report(*options), report(*options, "--pack")
    assert (raw["packed"], packed["packed"]) == (False, True)
    assert packed["hit_rate"] > raw["hit_rate"]
    with pytest.raises(InvalidArgumentError, match="nothing would be packed"):
        run("--pack", "--layer-bytes", 16)


def test_a_sweep_adds_the_given_sizes_and_repeats_single_runs():
    sweep = report("--sweep", "--device-full", 65536, "--host", "100MB")["sweep"]
    device = sweep[0]["device_bytes"]
    sizes = [0, 10**8, device // 2, *(device << n for n in range(5))]
    assert [point["host_bytes"] for point in sweep] == sizes
    assert sweep[0]["hits"]["host"] == 0 < sweep[-1]["hits"]["host"]
    assert sweep[4]["hits"] == report("--device-full", 65536, "--host-ratio", 2)["hits"]


def test_ratios_that_the_user_did_not_name_may_be_too_small_for_a_page():
    sweep = report("--sweep", "--device-full", 64)["sweep"]
    assert [point["host_bytes"] / point["device_bytes"] for point in sweep] == [0, 1, 2, 4, 8, 16]
    assert report("--device-full", 1, "--page-size", 1, "--layer-bytes", 1)["host_bytes"] == 0


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("--host 2GiB --host 1GiB", [1 << 30, 2 << 30]),
        ("--host 1GiB --host 1024MiB", [1 << 30]),
        ("--host 9GiB --host-ratio 1", [9 << 30]),
    ],
)
def test_two_host_flags_give_a_sweep_whatever_their_sizes(options, sizes):
    result = report(*options.split())
    assert list(result) == ["sweep"]
    assert [point["host_bytes"] for point in result["sweep"]] == sizes


def test_names_stay_text_in_the_table_and_the_plot(tmp_path):
    trace = shutil.copy(SAMPLE, tmp_path / (name := "[red]$\\bad{$ :smile: <b>.jsonl"))
    shown = run("--host", 0, "--host", "1GiB", "--plot", tmp_path / "a.svg", trace=trace).stdout
    assert name in shown
    assert {name, "1 GiB"} <= set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert "\x1b" not in run(trace=shutil.copy(SAMPLE, tmp_path / "a\x1b[2J.jsonl")).stdout


def test_the_table_tells_of_requests_that_never_fit():
    shown = run("--device-full", 64).stdout
    assert "never fit the device: 40, with 100.0% of the tokens" in shown


def test_a_trace_out_of_order_gets_a_warning(tmp_path):
    (trace := tmp_path / "t").write_text("\n".join(reversed(SAMPLE.read_text().splitlines())))
    assert "line 2 goes back in time" in run(trace=trace).stderr


def test_a_model_gives_the_layers_and_their_bytes(tmp_path):
    config = {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 256,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "dtype": "bfloat16",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    sizes = ("--device-memory", "64MiB", "--host", "0.25GiB")
    for model, layer_bytes in (
        (["--model", tmp_path], 256),
        (["--model", tmp_path / "config.json", "--kv-dtype", "float8_e4m3fn"], 128),
    ):
        ours = report(*model, *sizes)
        same = report("--layers", "1:2", "--window", 256, "--layer-bytes", layer_bytes, *sizes)
        assert ours | {"us_per_request": 0} == same | {"us_per_request": 0}
        assert 63 << 20 < ours["device_bytes"] <= 64 << 20

    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(UnsupportedError, match="recurrent state"):
        run("--model", tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InvalidArgumentError, match="has no usable config"):
        run("--model", tmp_path)


def test_a_model_with_recurrent_state(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_moe_text", "dtype": "bfloat16"}')
    options = ("--model", tmp_path, "--device-full", 65_536, "--device-states", 12)
    result = report(*options)
    state = 30 * (32 * 128 * 128 * 4 + 8192 * 4 * 2)
    assert (result["device_states"], result["device_tokens"]) == (12, {"full": 65_536})
    assert result["device_bytes"] == 65_536 * (20 << 10) + 12 * state
    assert min(result["hits"]["device"], result["hits"]["host"], result["misses"]["state"]) > 0
    assert sum((result["hits"] | result["misses"]).values()) == result["prompt_tokens"]
    text = run(*options).stdout
    assert "10 FULL + 30 recurrent layers" in text and "States: 12." in text
    assert f"{result['misses']['state'] / result['prompt_tokens']:.1%}" in text
    for count, cause in ((3, "must be"), (1 << 30, "is too large")):
        with pytest.raises(InvalidArgumentError, match=f"--device-states {cause}"):
            run("--model", tmp_path, "--device-states", count)


def test_deepseek_v4_has_the_bytes_of_sglangs_pool(tmp_path):
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    full, swa = 37_440 + 8_448 + 1_728, 3 * 149_760 + 65_536 + 16_384
    result = report("--model", tmp_path, "--device-full", 256_000, "--device-swa", 25_600)
    assert result["device_bytes"] == 1000 * full + 100 * swa
    for option in (("--page-size", 64), ("--kv-dtype", "bfloat16")):
        with pytest.raises(InvalidArgumentError, match="DeepSeek-V4 has pages of 256 tokens"):
            run("--model", tmp_path, *option)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--layers 5", "FULL:SWA"),
        ("--layers 0:0", "FULL:SWA"),
        ("--model x --window 4", "--model or --window, not both"),
        ("--kv-dtype int8", "needs --model"),
        ("--device-states 8", "--device-states was given, but the layout has no recurrent state"),
        ("--device-memory 1GiB --device-swa 4", "--device-memory or --device-swa, not both"),
        ("--device-memory cuda", "--device-memory must be a size"),
        ("--device-memory 20", "--device-memory is 20 B, but one page takes"),
        ("--device-memory 9999TiB", "--device-memory is too large"),
        ("--model ./absent", "'./absent' is neither a folder"),
        ("--model absent/config.json", "is neither a folder"),
        ("--model models/absent/here", "is neither a folder"),
        ("--model /", "is neither a folder"),
        ("--host 512", "--host is 512 B, but one page .*GiB"),
        ("--sweep --host 1", "--host is 1 B"),
        ("--host-ratio 0.00001", "--host-ratio 1e-05 gives .* no page"),
        ("--host-ratio 1e-30", "--host-ratio 1e-30 gives .* no page"),
        ("--host-ratio 1000000", "--host-ratio .* at most 256 TiB"),
        ("--device-full 1000000000 --page-size 1", "at most 134,217,728 pages"),
        ("--host lots", "--host must be a size"),
        ("--host 999999TiB", "--host is too large: .* 256 TiB"),
        ("--host-ratio nan", "--host-ratio must be"),
        ("--host-ratio -1", "--host-ratio must be"),
        ("--route best", "--route must be 'round-robin', 'random' or 'prefix'"),
        ("--route prefix --route random", "need --replicas"),
        ("--storage lots", "--storage must be a size"),
        ("--storage 4", "--storage is 4 B, but one page"),
        ("--storage 1TiB --host 0", "--storage fills the host tier"),
        ("--replicas 4096 --page-size 1", "--replicas is too large"),
        ("--format best", "format.*mooncake"),
        ("--plot a.png", "needs --sweep"),
        ("--sweep --plot a.txt", "must end in"),
        ("--sweep --plot absent/a.png", "no folder absent"),
        ("--block-size 64", "line 1: .* --block-size gives a block size of 64"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        run(*options.split())


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UnsupportedError, match=r"hiradix\[plot\]"):
        run("--sweep", "--plot", tmp_path / "a.png")


def test_bad_options_are_refused_before_the_trace_is_read(tmp_path):
    (trace := tmp_path / "t").write_text(SAMPLE.read_text()[:5000])
    with pytest.raises(InvalidArgumentError, match="--host is too large"):
        run("--host", "999TiB", "--limit", 1000, trace=trace)
    with pytest.raises(InvalidArgumentError, match="--replicas must be at most 4,096"):
        run("--replicas", 4097, "--limit", 1000, trace=trace)


def test_a_fleet_with_storage_gives_one_result():
    alone = report("--replicas", 4)
    shared = report("--replicas", 4, "--route", "round-robin", "--storage", "1TiB")
    assert alone["hits"]["storage"] == 0 < shared["hits"]["storage"]
    assert (shared["storage_bytes"], shared["requests_by_replica"]) == (1 << 40, [10] * 4)
    assert shared["hit_rate"] == sum(shared["hits"].values()) / shared["prompt_tokens"]
    assert (
        min(shared["hit_rate"], report("--replicas", 4, "--route", "prefix")["hit_rate"])
        > alone["hit_rate"]
    )


def test_a_sweep_of_a_fleet_compares_routers_and_storage(tmp_path):
    options = ("--replicas", 2, "--storage", "1TiB", "--sweep", "--limit", 2)
    sweep = report(*options, "--plot", tmp_path / "a.svg")["sweep"]
    routes, ratios = ("round-robin", "random", "prefix"), (0, 0.5, 1, 2, 4, 8, 16)
    assert [
        (p["storage_bytes"], p["route"], p["host_bytes"] / p["device_bytes"]) for p in sweep
    ] == [
        (storage, route, ratio)
        for storage in (0, 1 << 40)
        for route in routes
        for ratio in ratios[bool(storage) :]
    ]
    labels = {f"{route}, {size} storage" for route in routes for size in ("no", "1 TiB")}
    assert labels <= set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert {p["route"] for p in report(*options, "--route", "prefix")["sweep"]} == {"prefix"}


def test_the_table_and_the_bars_have_the_figures_of_the_json(tmp_path):
    options = "--replicas 3 --route prefix --route random --storage 0 --storage 1TiB --limit 12"
    rates = [f"{point['hit_rate']:.1%}" for point in report(*options.split())["sweep"]]
    shown = run(*options.split(), "--plot", tmp_path / "a.svg").stdout
    assert set(rates) <= set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert [line.split()[-13] for line in shown.splitlines()[-4:]] == rates
    shown = run(*options.split(), "--host", 0, "--host-ratio", 4).stdout
    assert [line.split()[-1] for line in shown.splitlines()[-4:]] == rates


def test_several_files_a_folder_and_standard_input_are_one_trace(tmp_path):
    lines = SAMPLE.read_text().splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_text("".join(lines[:25]))
    (tmp_path / "b.jsonl").write_text("".join(lines[25:]))
    piped = CliRunner().invoke(
        app, ["replay", "-", "--json", "--limit", "40"], input="".join(lines)
    )
    files = run("--json", tmp_path / "b.jsonl", "--format", "mooncake", trace=tmp_path / "a.jsonl")
    expected = report()["hits"]
    for result in (piped, files, run("--json", trace=tmp_path)):
        assert json.loads(result.stdout)["hits"] == expected


def test_text_goes_through_the_tokenizer_of_the_model_unless_one_is_named(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    for name, split in (
        ("model", pre_tokenizers.WhitespaceSplit),
        ("other", pre_tokenizers.Whitespace),
    ):
        (tmp_path / name).mkdir()
        tokenizer = Tokenizer(
            models.WordLevel({word: n for n, word in enumerate("?abcdefghijklmnop")}, unk_token="?")
        )
        tokenizer.pre_tokenizer = split()
        tokenizer.save(str(tmp_path / name / "tokenizer.json"))
        (tmp_path / name / "tokenizer_config.json").write_text(
            '{"tokenizer_class": "PreTrainedTokenizerFast"}'
        )
    (config := tmp_path / "model" / "config.json").write_text('{"model_type": "llama"}')
    (trace := tmp_path / "t.jsonl").write_text('{"prompt": "one, two, three"}')
    for options, count in (((), 3), (("--tokenizer", tmp_path / "other"), 5)):
        result = run("--json", "--model", config, *options, trace=trace)
        assert json.loads(result.stdout)["prompt_tokens"] == count


@pytest.fixture
def recorded(tmp_path):
    """A request with an answer, its next turn, a flush, and that turn again."""
    turn = {"timestamp": 0, "input_length": 130, "output_length": 0, "hash_ids": [*range(8)]}
    lines = [
        header(),
        turn | {"order": 0, "input_length": 40, "output_length": 60, "hash_ids": [*range(6)]},
        turn | {"order": 1},
        {"order": 2, "flush": True},
        turn | {"order": 3},
    ]
    (path := tmp_path / "recorded.jsonl").write_text(
        "".join(f"{json.dumps(line)}\n" for line in lines)
    )
    return path


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ("", {}),
        (
            "--host 256KiB --no-pack --chunk 64",
            {"host_bytes": 256 << 10, "packed": False, "chunk": 64},
        ),
        ("--host-ratio 2", {"host_bytes": 32 << 20}),
        (
            "--device-full 4096",
            {"device_tokens": {"full": 4096, "swa": 2048}, "device_bytes": 12 << 20},
        ),
        ("--page-size 32", {"page_size": 32}),
    ],
)
def test_a_recorded_trace_gives_the_defaults(recorded, options, changes):
    result = json.loads(run("--json", *options.split(), trace=recorded).stdout)
    expected = {
        "device_tokens": {"full": 8192, "swa": 2048},
        "device_bytes": 16 << 20,
        "host_bytes": 40 << 20,
        "page_size": 16,
        "chunk": 512,
        "packed": True,
        "hit_rate": 96 / 300,
    }
    assert result == result | expected | changes


def test_a_recorded_trace_with_a_sweep_or_another_model(recorded):
    sweep = json.loads(run("--json", "--sweep", trace=recorded).stdout)["sweep"]
    assert [point["host_bytes"] >> 20 for point in sweep] == [0, 8, 16, 32, 40, 64, 128, 256]
    other = json.loads(run("--json", "--layers", "1:0", "--layer-bytes", 64, trace=recorded).stdout)
    assert (other["device_bytes"], other["packed"]) == ((16 << 20) - 16 * 64, False)
    assert "recorded by sglang\nFULL + SWA (window 64) layers" in run(trace=recorded).stdout
    with pytest.raises(InvalidArgumentError, match="need --layers"):
        run("--window", 8, trace=recorded)
    recorded.write_text(recorded.read_text().replace('"chunk": 512', '"chunk": -1'))
    with pytest.raises(InvalidArgumentError, match=r"recorded.jsonl: .* setting.chunk must be"):
        run(trace=recorded)
