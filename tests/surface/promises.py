"""What the package exports today, one promise a line."""

import ast
import dataclasses
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

import headrace
from headrace.core.flags import flag_of
from headrace.core.foreign_options import IGNORED_SWITCHES, IGNORED_VALUES
from headrace.engine.api.adapter_names import AdapterUpdate
from headrace.engine.api.engine import Flushed, TextSide
from headrace.engine.api.labels import LabelScores
from headrace.engine.api.native import GenerateBody
from headrace.engine.api.vectors import EncodeBody
from headrace.lang.program import Program
from headrace.lang.state import Forks
from headrace.router import app as router
from headrace.server.app import ROUTERS
from headrace.text.params import SamplingParams
from tests.surface.commands import choices, is_shown, parsers

PACKAGE = Path(headrace.__file__).parent
# Not exported by name, but public functions return them.
RETURNED = AdapterUpdate, Flushed, Forks, LabelScores, Program, TextSide


def _signature(function):
    signature = inspect.signature(function)
    kept = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    return re.sub(r"=\w+\(.*\)(?=[,)])", "=...", str(inspect.Signature(kept)))  # no addresses


def _assigned(kind):
    """The attributes that the class's own methods give to an instance."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and getattr(node.value, "id", None) == "self":
            yield node.attr


def _described(name, value):
    if not inspect.isclass(value):
        yield name + (_signature(value) if callable(value) else "")
        return
    made_by_users = value not in RETURNED and inspect.isfunction(value.__init__)
    made_by_users &= value is not headrace.ProgramState
    yield name + (_signature(value.__init__) if made_by_users else "")
    # Fields of the options are pinned as flags.
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    ours = [base for base in value.__mro__ if base.__module__.startswith("headrace")]
    members = {member for base in ours for member in (*vars(base), *_assigned(base))}
    for member in members - {field.name for field in fields}:
        if not member.startswith("_"):
            yield from _described(f"{name}.{member}", getattr(value, member, None))


def _python():
    for name in headrace.__all__:
        yield from _described(f"headrace.{name}", getattr(headrace, name))
    for kind in RETURNED:
        yield from _described(kind.__name__, kind)
    for path in PACKAGE.glob("srt/**/[a-z]*.py"):
        module = import_module(_module_name(path))
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            yield from [full] if value is headrace.Engine else _described(full, value)


def _module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def _fields():
    """Python takes these as keywords, and HTTP in a body."""
    bodies = {"generate": GenerateBody, "encode": EncodeBody, "sampling_params": SamplingParams}
    for name, body in bodies.items():
        yield from (f"{name} {field}" for field in body.__struct_fields__)


def _flags():
    yield from (f"headrace serve {flag_of(name)}" for name in (*IGNORED_VALUES, *IGNORED_SWITCHES))
    for command, parser in parsers().items():
        for action in parser._actions:
            if is_shown(action):
                yield from (f"{command} {flag}" for flag in action.option_strings)
                yield from (f"{command} {action.option_strings[0]} {c}" for c in choices(action))


def promises():
    runnable = [*PACKAGE.glob("[a-z]*.py"), *PACKAGE.glob("benchmark/[a-z]*.py")]
    routes = [route for each in ROUTERS for route in each.routes]
    routes = [route for route in routes if not route.path.startswith("/page/")]
    groups = {
        "python": _python(),
        "module": map(_module_name, runnable),
        "flag": _flags(),
        "field": _fields(),
        "route": ["GET /openapi.json", *(f"{m} {r.path}" for r in routes for m in r.methods)],
        "router": (*router.PROBES, *router.WORKER_ROUTES),
    }
    return {f"{kind}: {line}" for kind, lines in groups.items() for line in lines}
