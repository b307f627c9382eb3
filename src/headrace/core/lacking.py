"""Systems that SGLang's flags can ask for and Headrace lacks. `docs/sglang.md` lists the same."""

from fnmatch import fnmatchcase

from headrace.core.errors import LaunchError

# By system: a flag, and the values that ask for it, or none if any does.
LACKING: dict[str, tuple[str, ...]] = {
    "bitsandbytes": ("--quantization bitsandbytes", "--load-format bitsandbytes"),
    "QoQ": ("--quantization qoq",),
    "this format of weights": (
        "--quantization marlin mxfp8 auto-round* quark* petit_nvfp4 modelslim mlx_*",
        "--load-format npcache sharded_state mistral layered fastsafetensors runai_streamer",
    ),
    "quantizing with ModelOpt": ("--modelopt-*", "--quantize-and-serve"),
    "DFLASH": ("--speculative-algorithm DFLASH", "--speculative-dflash-*"),
    "DSPARK": ("--speculative-algorithm DSPARK", "--speculative-dspark-*"),
    "inexact acceptance of drafts": ("--speculative-accept-threshold-*",),
    "Gaudi (HPU)": ("--device hpu",),
    "Ascend (NPU)": ("--device npu", "--disaggregation-transfer-backend ascend"),
    "context parallelism": ("--attn-cp-size", "--dcp-*", "--enable-prefill-cp"),
    "elastic expert parallelism": ("--elastic-ep-*", "--enable-elastic-expert-backup"),
    "experts on the CPU with KTransformers": ("--kt-*",),
    "diffusion language models": ("--dllm-*",),
    "separate servers for encoders": ("--encoder-*", "--language-only"),
    "LMCache or FlexKV": ("--enable-lmcache", "--enable-flexkv"),
    "HiSparse": ("--enable-hisparse",),
    "publishing KV events": ("--kv-events-config",),
    "gRPC or HTTP/2": ("--grpc-*", "--smg-grpc-mode", "--enable-http2"),
    "tools that the server runs": ("--tool-server",),
}


def refuse_if_lacking(flag: str, value: object) -> None:
    if value is None or value is False:
        return
    for system, requests in LACKING.items():
        for pattern, *values in map(str.split, requests):
            if not fnmatchcase(flag, pattern):
                continue
            if not values:
                raise _refusal(flag, system)
            if isinstance(value, str) and any(
                fnmatchcase(value.lower(), v.lower()) for v in values
            ):
                raise _refusal(f"{flag} {value!r}", system)


def _refusal(request: str, system: str) -> LaunchError:
    return LaunchError(f"{request} is refused: Headrace does not support {system}")
