"""Launch lines, configuration files and keywords."""

import dataclasses
import json
import logging
import shlex

import pytest

from headrace import ServerArgs
from headrace.cli.flags import parse_flags
from headrace.core import foreign_options
from headrace.core.conflicts import EXCLUDES, NEEDS
from headrace.core.errors import LaunchError
from headrace.core.flags import flag_of
from headrace.core.options import FIELD_OF, without_secrets


def parse(line):
    return parse_flags("headrace serve", shlex.split(line))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m", {}),
        ("--model m --tp 2 --dp 1 --mem-fraction 0.8", {"tp_size": 2, "mem_fraction_static": 0.8}),
        ("--model-path=m --context-len 9 --page_size=4", {"context_length": 9, "page_size": 4}),
        ("--port 1 m --chunked-prefill-size -1", {"port": 1, "chunked_prefill_size": -1}),
        ("m --cuda-graph-max-bs 8", {"cuda_graph_max_bs_decode": 8}),
        ("m --dtype Float16 --log-level DEBUG", {"dtype": "float16", "log_level": "debug"}),
        ("m --stream-output", {"incremental_streaming_output": True}),
        ("m --speculative-algo eagle3", {"speculative_algorithm": "EAGLE3"}),
        ("m --json-model-override-args '{\"a\": 1}'", {"json_model_override_args": {"a": 1}}),
        ("m --kv-cache-dtype auto --cuda-graph-bs 1 2 4 --enable-p2p-check", {}),
    ],
)
def test_both_dialects_and_prefixes(line, expected):
    args = parse(line)
    assert args == ServerArgs("m", **expected)
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "name a model"),
        ("m --model-path n", "named twice"),
        ("m --port http", "--port 'http' is not valid"),
        ("m --mem-fraction-static nan", "--mem-fraction-static"),
        ("m --dtype int4", "choose from .*bfloat16"),
        ("m --preferred-sampling-params {", "--preferred-sampling-params"),
        pytest.param("m --mm-process-config " + "[" * 10**5, "--mm-process-config", id="deep"),
        ("m --chunked-prefill-size 0", "positive"),
        ("m --max-queued-requests 0", "--max-queued-requests .* >= 1"),
        ("m --ssl-keyfile k", "needs --ssl-certfile"),
        ("m --max 1", "ambiguous"),
        ("m --api=marker", "--api could match --api-key"),
        ("m --otlp-traces-endpoint http://me:marker@localhost/v1", "no password"),
        ("m --apikey marker", "no option --apikey; did you mean --api-key"),
        ("m --api-key my marker", "one word"),
        ("m --enable-custom-logit-processor", "not supported.*--custom-logit-processors"),
        ("m --kv-cache-dtype fp4_e2m1", "choose from auto, bf16, bfloat16, fp8_e4m3"),
    ],
)
def test_a_bad_line_says_what_to_change(line, words):
    with pytest.raises(LaunchError, match=words) as caught:
        parse(line)
    assert "marker" not in str(caught.value)


def test_a_choice_of_implementation_gets_a_notice(caplog, monkeypatch):
    monkeypatch.setattr(foreign_options, "log", logging.getLogger("notices"))
    ServerArgs("m", attention_backend="fa3", enable_nccl_nvls=False)
    assert [message.split(":")[0] for message in caplog.messages] == [
        "Ignoring --attention-backend"
    ]


def test_no_option_is_both_ours_and_foreign():
    foreign = {*foreign_options.IGNORED_VALUES, *foreign_options.IGNORED_SWITCHES}
    assert not FIELD_OF.keys() & {*foreign, foreign_options.SENT_CODE}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_line_wins_over_the_file_and_the_file_over_the_environment(
    tmp_path, monkeypatch, encoding
):
    lines = ["model: m", "tp: 2", "port: 1", "api_key: 0123", "disable-radix-cache: yes"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    monkeypatch.setenv("HEADRACE_API_KEY", "unused")
    monkeypatch.setenv("HEADRACE_ADMIN_API_KEY", "admin")
    expected = {"api_key": "0123", "admin_api_key": "admin", "disable_radix_cache": True}
    args = parse(f"--config {tmp_path}/c.yaml --port 2")
    assert args == ServerArgs("m", tp_size=2, port=2, **expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- port", "lines like"),
        ("a: 1\napi-key: marker: x", "line 2"),
        ("prot: 1", "did you mean --port"),
        ("api-key: marker\napi-key: other", "line 2.*twice"),
        ("api-key: !!bool marker", "not plain text"),
        ("lora-paths: [2001-13-45]", "not plain text"),
        ("json-model-override-args: &a {b: *a}", "not plain text"),
        pytest.param("- " * 2000, "nested too deeply", id="deep"),
        ("tp: 1\ntp-size: 2", "twice"),
        ("api-key:", "--api-key has no value"),
    ],
)
def test_a_bad_file_says_where(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(LaunchError, match=words) as caught:
        parse(f"m --config {tmp_path}/c.yaml")
    assert "marker" not in str(caught.value)


def test_args_survive_copying_and_hide_their_keys():
    args = ServerArgs("m", api_key="marker", admin_api_key="marker", disable_cuda_graph=True)
    assert args.disable_decode_cuda_graph and args.disable_prefill_cuda_graph
    assert "marker" not in f"{args} {without_secrets(args)}"
    assert ServerArgs(**without_secrets(args)) == dataclasses.replace(
        args, api_key=None, admin_api_key=None
    )


# How an option is switched on where that is not `True`, and what it then needs beside it.
ON = {
    **dict.fromkeys(("tp_size", "pp_size", "api_processes", "max_lora_rank"), 2),
    **dict.fromkeys(("ep_size", "attn_dp_size", "nnodes", "pdmux_prefill_sms"), 2),
    **dict.fromkeys(("cpu_offload_gb", "ep_num_redundant_experts"), 2),
    **dict.fromkeys(("ds_channel_config_path", "hicache_storage_dir", "ssl_keyfile"), "a"),
    "speculative_draft_model_path": "a",
    "remote_instance_weight_loader_seed_instance_ip": "a",
    "lora_target_modules": ["q_proj"],
    "hicache_storage_backend": "file",
    "disaggregation_mode": "decode",
    "kv_cache_dtype": "fp8_e4m3",
    "speculative_algorithm": "NGRAM",
}
BESIDE = {
    **{name: {"tp_size": 2} for name in ("ep_size", "attn_dp_size")},
    "nnodes": {"tp_size": 2, "dist_init_addr": "a:1"},
    "remote_instance_weight_loader_seed_instance_ip": {"load_format": "remote_instance"},
}


def switched_on(name):
    needed = switched_on(NEEDS[name]) if name in NEEDS and name != "ds_channel_config_path" else {}
    return {name: ON.get(name, True)} | BESIDE.get(name, {}) | needed


def test_options_that_work_alone_are_refused_together_by_both_names():
    for name, others in EXCLUDES.items():
        for other in others:
            ServerArgs("m", **switched_on(name))
            ServerArgs("m", **switched_on(other))
            with pytest.raises(LaunchError, match=f"{flag_of(name)} .* {flag_of(other)}$"):
                ServerArgs("m", **switched_on(name) | switched_on(other))


def test_an_option_without_the_one_that_it_needs_names_both():
    for name, needed in NEEDS.items():
        with pytest.raises(LaunchError, match=f"{flag_of(name)} needs {flag_of(needed)}"):
            ServerArgs("m", **{name: ON.get(name, True)})


@pytest.mark.parametrize("adapters", [None, ["a=b", "c"], {"a=1": "b"}])
def test_options_reach_a_child_process_unchanged(adapters):
    lists = {"allowed_media_domains": ["a.test", "b.test"], "lora_paths": adapters}
    args = ServerArgs("m", json_model_override_args={"a": [1]}, metrics_prefix="", **lists)
    assert ServerArgs(**json.loads(json.dumps(vars(args)))) == args


def test_help_is_grouped_by_topic(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    text = capsys.readouterr().out
    assert text.index("memory and scheduling:") < text.index("--page-size") < text.index("API:")
    assert "--attention-backend" not in text
