"""Systems that SGLang's flags can ask for and Headrace lacks. `docs/sglang.md` lists the same."""

import re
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
# The values at which some of those flags ask for nothing.
NEUTRAL = {
    "--attn-cp-size": "1",
    "--dcp-size": "1",
    "--elastic-ep-backend": "none",
    "--speculative-accept-threshold-acc": "1",
    "--speculative-accept-threshold-single": "1",
}


def leaves_off(flag: str, value: object) -> bool:
    """Whether this is a lacking system's own flag, but does not turn it on."""
    if value is None or value is False or (isinstance(value, list) and not value):
        return any(fnmatchcase(flag, request) for each in LACKING.values() for request in each)
    return flag in NEUTRAL and NEUTRAL[flag] == re.sub(r"\.0*$", "", str(value).lower())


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
