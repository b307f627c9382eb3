"""`headrace bench`: a benchmark's flags, read into its options."""

from dataclasses import fields
from typing import Any, get_origin

from headrace.bench.options import Offline, OneBatch, Serving
from headrace.cli.flags import parse_flags
from headrace.core.errors import LaunchError
from headrace.core.flags import Parser, checked_fields, choices_of, flag_of
from headrace.text.tokenizer import keep_torch_out

_OPTIONS: dict[str, Any] = {"serving": Serving, "one-batch": OneBatch, "offline": Offline}


def bench(words: list[str]) -> int:
    name, *rest = words or ["--help"]
    if name not in _OPTIONS:
        lines = (f"  {name:<11}{kind.__doc__}" for name, kind in _OPTIONS.items())
        usage = "usage: headrace bench NAME [flags]\n\n" + "\n".join(lines)
        if name not in ("-h", "--help"):
            raise LaunchError(f"there is no benchmark {name!r}\n\n{usage}")
        print(usage)
        return 0
    parser = _parser(f"headrace bench {name}", _OPTIONS[name])
    if name == "serving":
        from headrace.bench import serving

        keep_torch_out()
        return serving.run(Serving(**checked_fields(Serving, vars(parser.parse_args(rest)))))

    parsed, server_flags = parser.parse_known_args(rest)
    given = checked_fields(_OPTIONS[name], vars(parsed))
    args = parse_flags(
        parser.prog, server_flags, log_level="warning", incremental_streaming_output=True
    )
    if args.skip_tokenizer_init:
        raise LaunchError("prompts are drawn from the tokenizer; drop --skip-tokenizer-init")
    if not args.trust_remote_code:
        keep_torch_out()
    from headrace.bench import offline, one_batch

    if name == "offline":
        return offline.run(Offline(**given), args)
    return one_batch.run(OneBatch(**given), args)


def _parser(command: str, options: Any) -> Parser:
    parser = Parser(command, f"{command} [flags]", description=options.__doc__)
    for spec in fields(options):
        flag, text = flag_of(spec.name), spec.metadata["help"]
        if spec.type is bool:
            parser.add_argument(flag, action="store_true", help=text)
            continue
        listed = get_origin(spec.type) is tuple
        default = spec.default
        if default not in (None, ()):
            text += f" [{default[0] if isinstance(default, tuple) else default}]"
        choices = choices_of(spec.type)
        parser.add_argument(
            flag,
            choices=choices or None,
            nargs="+" if listed else None,
            metavar=None if choices else spec.name.rpartition("_")[2].upper(),
            help=text,
        )
    return parser
