"""The `headrace` command. Each subcommand imports what it needs only once it is chosen."""

import signal
import sys
from collections.abc import Callable

from headrace import __version__
from headrace.cli.flags import parse_flags
from headrace.cli.secrecy import hide_from_process_list
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs


def _serve(words: list[str]) -> int:
    """serve a model over HTTP"""
    return serve_with(parse_flags("headrace serve", words))


def serve_with(args: ServerArgs) -> int:
    from headrace.server.launch import serve

    if args.dp_size > 1:
        from headrace.router.replicas import serve_replicas

        return serve_replicas(args)
    return serve(args)


def _router(words: list[str]) -> int:
    """spread requests over several servers"""
    from headrace.router import launch, options

    args = options.parse_flags(words)
    hide_from_process_list([args.front.api_key, args.front.admin_api_key, args.worker_api_key])
    return launch.route(args)


def _plan(words: list[str]) -> int:
    """estimate how a model fits some GPUs"""
    from headrace.cli.plan import plan

    return plan(words)


def _chat(words: list[str]) -> int:
    """talk to a model in the terminal"""
    args = parse_flags("headrace chat", words, log_level="warning")
    from headrace.cli.chat import chat

    return chat(args)


def _train_draft(words: list[str]) -> int:
    """learn a draft head for speculative decoding"""
    from headrace.cli.train_draft import train_draft

    return train_draft(words)


def _calibrate_channels(words: list[str]) -> int:
    """rank a model's channels for double sparsity"""
    from headrace.cli.calibrate import calibrate_channels

    return calibrate_channels(words)


def _bench(words: list[str]) -> int:
    """measure a server or an engine"""
    from headrace.cli.bench import bench

    return bench(words)


def _version(words: list[str]) -> int:
    """print the version"""
    print(f"headrace {__version__}")
    return 0


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "serve": _serve,
    "router": _router,
    "plan": _plan,
    "chat": _chat,
    "train-draft": _train_draft,
    "calibrate-channels": _calibrate_channels,
    "bench": _bench,
    "version": _version,
}


def _usage() -> str:
    lines = (f"  {name:<20}{command.__doc__}" for name, command in _COMMANDS.items())
    return "usage: headrace COMMAND [MODEL] [flags]\n\n" + "\n".join(lines)


def main(words: list[str] | None = None) -> None:
    name, *rest = (sys.argv[1:] if words is None else words) or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
        return
    command = _COMMANDS.get("version" if name == "--version" else name)
    if command is None:
        print(f"headrace: there is no command {name!r}\n\n{_usage()}", file=sys.stderr)
        sys.exit(2)
    exit_after(lambda: command(rest))


def exit_after(command: Callable[[], int]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwind, so that children are ended
    try:
        sys.exit(command())
    except LaunchError as error:
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
