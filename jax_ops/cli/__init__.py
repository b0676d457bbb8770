"""The `jax-ops` command. docs/command.md is its manual."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from jax_ops.cli import arguments, info, run
from jax_ops.cli.messages import say


def command() -> NoReturn:
    """`main` as a process. After a signal it does not wait for the work that XLA cannot stop, as Python would."""
    status: str | int | None
    try:
        status = main()
    except SystemExit as request:
        status = request.code
    if isinstance(status, int) and status > 128:
        os._exit(status)
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status. Whatever a user can put right is one line on standard error, and status 2."""
    # As exceptions, these leave no half-written file behind.
    previous = {number: signal.signal(number, _exit_on_signal) for number in (signal.SIGTERM, signal.SIGHUP)}
    for number, handler in previous.items():
        if handler == signal.SIG_IGN:  # nohup
            signal.signal(number, handler)
    try:
        with warnings.catch_warnings():
            _show_each_warning_as_one_line()
            options = arguments.parse(argv)
            if options.command == "info":
                info.show(options)
            else:
                run.run(options)
            sys.stdout.flush()
        return 0
    except BrokenPipeError:
        _abandon_standard_output()
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        say("interrupted")
        return 128 + signal.SIGINT
    except (ValueError, TypeError, MemoryError, OSError) as error:
        say(f"error: {_describe(error)}")
        _abandon_standard_output()
        return 2
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _exit_on_signal(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return arguments.spell_as_flags(str(error)) or type(error).__name__


def _show_each_warning_as_one_line() -> None:
    seen = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in seen:  # a file is read twice
            seen.add(str(message))
            say(f"warning: {arguments.spell_as_flags(str(message))}")

    warnings.showwarning = show


def _abandon_standard_output() -> None:
    """If it cannot be written, keeps Python from trying again on exit and printing a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
