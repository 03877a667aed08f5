"""The command line. It imports torch only once there is work, so that --help is quick."""

import gc
import os
import sys

from distquant import commands
from distquant.base import early_warning
from distquant.base.logs import log_to_stderr, printable
from distquant.cli.output import printed
from distquant.config.arguments import parse_command
from distquant.errors import GateFailed, Impossible, Stopped, UserError


def run_process() -> None:
    """The `distquant` command. torch and transformers make millions of lasting objects, and
    scanning those for garbage at import and at exit would take seconds."""
    early_warning.listen()
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    log_to_stderr()
    try:
        if argv[:1] == ["submit"]:
            from distquant import submit

            return submit.main(argv[1:])
        if argv[:1] == ["compat"]:
            from distquant.cli import compat

            return compat.main(argv[1:])
        _, config = parse_command(argv)
        print(printable(commands.run(config, printed)))
    except UserError as error:
        if isinstance(error, Impossible):
            print(printable(str(error.result)))
        _complain(f"error: {error}")
        return 2
    except GateFailed as failure:
        print(printable(str(failure.result)))
        _complain(f"gate failed: {failure}")
        return 3
    except Stopped:
        _complain("stopped as asked. The same command again goes on.")
        return early_warning.EXIT_STATUS
    except BrokenPipeError:  # `distquant inspect ... | head`
        sys.stdout = None
        return 0
    except OSError as error:  # a full disk, a lost mount
        _complain(f"error: {error}. Mend that, and run the command again.")
        return 2
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130
    return 0


def _complain(message: str) -> None:
    print(f"distquant: {printable(message)}", file=sys.stderr)
