"""The `lazyclip` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import av

from lazyclip import __version__
from lazyclip._io import urls
from lazyclip.cli import convert, demo, inspect, lerobot_train, optimize, preview, prune, verify
from lazyclip.errors import LazyClipError, LazyClipWarning

_COMMANDS = (demo, inspect, verify, preview, optimize, convert, prune, lerobot_train)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse quotes the words that it can't place, and one may be a signed URL."""
        words = ["<URL>" if urls.holds_secret(word) else word for word in message.split(" ")]
        super().error(" ".join(words))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="lazyclip", description="Video in place of pixels in replay buffers.")
    parser.add_argument("--version", action="version", version=f"lazyclip {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name, about = module.__name__.rpartition(".")[2], module.__doc__ or ""
        command = commands.add_parser(
            name.replace("_", "-"), help=about.partition("\n")[0], description=about
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that are not UTF-8.
    arguments = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.simplefilter("default", LazyClipWarning)
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            return arguments.run(arguments)
        except BrokenPipeError:  # As after `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (LazyClipError, ImportError, OSError, MemoryError, av.FFmpegError) as error:
            _say(f"error: {str(error) or 'out of memory'}")
            return 1
        except KeyboardInterrupt:
            _say("interrupted")
            return 130


def _say(message: str) -> None:
    print(f"lazyclip: {message}", file=sys.stderr)
