"""What a release offered is still there. Additions are allowed, and removals are not."""

import importlib
import json
import pathlib
import pkgutil

import pytest

from tests.surface import record

RELEASES = sorted(pathlib.Path(__file__).parent.glob("*.json"))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def broken_calls(old, new):
    """Why a call that suited the parameters `old` might not suit `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"lost {name}"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind != kind and (kind.startswith("VAR") or new_kind != "POSITIONAL_OR_KEYWORD"):
            yield f"made {name} {new_kind}"
        elif kind in BY_POSITION and new_place != place:
            yield f"moved {name}"
        if default not in (None, new_default):
            yield f"changed the default of {name} from {default} to {new_default}"
    for name, (_, kind, default) in now.items():
        if default is None and not kind.startswith("VAR"):
            yield f"requires {name}"


def losses(path, old, new):
    for reason in broken_calls(old.get("parameters", ()), new.get("parameters", ())):
        if "parameters" in old:
            yield f"{path} {reason}"
    for name, member in old.get("members", {}).items():
        if name in new.get("members", ()):
            yield from losses(f"{path}.{name}", member, new["members"][name])
        else:
            yield f"{path} lost {name}"


def test_names_keep_their_signatures(release):
    problems = []
    for path, old in release["names"].items():
        home, name = path.split(":")
        if home in record.PACKAGES and name not in importlib.import_module(home).__all__:
            problems.append(f"{path} is not exported")
        problems += losses(path, old, record.describe(pkgutil.resolve_name(path)))
    assert not problems


def test_the_command_keeps_its_flags(release):
    flags = record.command_flags()
    assert not release["command"].keys() - flags.keys()
    for flag, old in release["command"].items():
        new = flags[flag]
        # A default of None is worked out from the other options, and their tests cover it.
        assert new["default"] in (old["default"], None), flag
        assert not new["choices"] or set(new["choices"]) >= set(old["choices"]), flag
        assert new["is_switch"] == old["is_switch"], flag
        assert new["repeats"] >= old["repeats"] and new["required"] <= old["required"], flag
    commands = {flag.split()[0] for flag in release["command"]}
    added = [flag for flag in flags.keys() - release["command"] if flag.split()[0] in commands]
    assert not [flag for flag in added if flags[flag]["required"]]


def test_the_benchmark_keeps_its_flags(release):
    for module, flags in release["scripts"].items():
        assert not set(flags) - set(record.script_flags(module)), module
    for name, choices in release["benchmark"].items():
        assert not set(choices) - set(record.benchmark_choices()[name]), name


@pytest.mark.parametrize(
    ("changed", "reasons"),
    [
        (lambda x, w=1, bias=None, *, norm=None, precision=None: 0, []),
        (lambda x=0, w=1, norm=None: 0, []),
        (lambda x, w=1: 0, ["lost norm"]),
        (lambda x, bias=None, w=1, *, norm=None: 0, ["moved w"]),
        (lambda x, *, w=1, norm=None: 0, ["made w KEYWORD_ONLY"]),
        (lambda x, w=2, *, norm=None: 0, ["changed the default of w from 1 to 2"]),
        (lambda x, w=1, *, norm=None, precision: 0, ["requires precision"]),
    ],
)
def test_a_change_that_breaks_a_call_is_noticed(changed, reasons):
    old = record.parameters(lambda x, w=1, *, norm=None: 0)
    assert list(broken_calls(old, record.parameters(changed))) == reasons
