"""What is public is listed in public_surface.txt. A line goes only with a step in the changelog.

After adding a name or an argument on purpose, run this file as a script to append it.
"""

import argparse
import inspect
from pathlib import Path

import lazyclip
import lazyclip.distributed
import lazyclip.lerobot
import lazyclip.sb3
from lazyclip import cli

LISTED = Path(__file__).with_name("public_surface.txt")


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {position}" * (parameter.kind < parameter.VAR_POSITIONAL)
        default = f"={parameter.default!r}" * (parameter.default is not parameter.empty)
        if parameter.name != "self":
            yield f"{name}({parameter.name}{default}){place}"


def written_here(value):
    function = inspect.unwrap(getattr(value, "__func__", getattr(value, "fget", value)))
    return inspect.isfunction(function) and function.__module__.startswith("lazyclip")


def describe(name, value):
    yield name
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isclass(value):
        yield from (f"{name}.{f}" for f in inspect.get_annotations(value) if f[0] != "_")
        for member, raw in inspect.getmembers_static(value):  # Inherited ones count too.
            if (member == "__init__" or member[0] != "_") and written_here(raw):
                yield from describe(f"{name}.{member}", getattr(value, member))
    elif inspect.isroutine(value):
        yield from parameters(name, value)


def surface():
    for module in lazyclip, lazyclip.distributed, lazyclip.lerobot, lazyclip.sb3:
        yield from describe(module.__name__, module)
    for command in cli._COMMANDS:
        name = command.__name__.rpartition(".")[2].replace("_", "-")
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        for action in parser._actions:
            yield from (f"lazyclip {name} {f}" for f in action.option_strings or [action.metavar])


def test_the_public_surface_is_the_listed_one():
    now, listed = set(surface()), set(LISTED.read_text().splitlines())
    assert not listed - now, "released, so it must stay"
    assert not now - listed, "new: make it private, or list it for good"


if __name__ == "__main__":
    listed = LISTED.read_text().splitlines()
    LISTED.write_text("".join(f"{line}\n" for line in dict.fromkeys([*listed, *surface()])))
