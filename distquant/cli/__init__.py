"""The command line. It imports torch only once there is work to do, so that --help is quick."""

import gc
import os
import sys

from distquant import commands
from distquant.base import early_warning
from distquant.base.logs import log_to_stderr, printable
from distquant.cli.output import render_outcome
from distquant.config.arguments import parse_command
from distquant.errors import GateFailed, Impossible, Stopped, UserError

_EXIT_MISTAKE = 2
_EXIT_GATE_FAILED = 3
_EXIT_INTERRUPTED = 130
_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000


def run_process() -> None:
    """Run the `distquant` command as the whole of this process, and exit with its status."""
    early_warning.listen()
    # torch and transformers make millions of lasting objects. Scanning those for garbage, at import
    # and again at exit, would take seconds.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: list[str] | None = None) -> int:
    """Run a command line, print its result or its error, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log_to_stderr()

    try:
        return _dispatch(argv)
    except UserError as error:
        if isinstance(error, Impossible):
            print(printable(str(error.result)))
        _print_error(f"error: {error}")
        return _EXIT_MISTAKE
    except GateFailed as failure:
        print(printable(str(failure.result)))
        _print_error(f"gate failed: {failure}")
        return _EXIT_GATE_FAILED
    except Stopped:
        _print_error("stopped as asked. Run the same command again to resume.")
        return early_warning.EXIT_STATUS
    except BrokenPipeError:
        # The reader has had enough, as in `distquant inspect ... | head`. Python would otherwise
        # fail again when it flushes the output at exit.
        sys.stdout = None
        return 0
    except OSError as error:  # The disk may be full, or a mount lost.
        _print_error(f"error: {error}. Fix that, and run the command again.")
        return _EXIT_MISTAKE
    except KeyboardInterrupt:
        _print_error("interrupted")
        return _EXIT_INTERRUPTED


def _dispatch(argv: list[str]) -> int:
    """Run the command that the arguments name. `submit` and `compat` have their own parsers."""
    match argv:
        case ["submit", *arguments]:
            from distquant import submission

            return submission.main(arguments)
        case ["compat", *arguments]:
            from distquant.cli import compat

            return compat.main(arguments)

    _, config = parse_command(argv)
    print(printable(commands.run(config, render_outcome)))
    return 0


def _print_error(message: str) -> None:
    print(f"distquant: {printable(message)}", file=sys.stderr)
