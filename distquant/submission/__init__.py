"""Send a command to a cluster: `distquant submit slurm|ray [OPTIONS] -- COMMAND ...`"""

import argparse
from typing import Any

from distquant.config.arguments import parse_command
from distquant.config.usage import describe_with_examples
from distquant.errors import UserError
from distquant.submission import ray_job, slurm_job


def main(argv: list[str]) -> int:
    """Submit the command that follows `--` in `argv`, and return the exit code."""
    options, command, config = parse(argv)
    return int(options.submit(options, command, config))


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str], Any]:
    """Return the scheduler's options, the command that follows `--`, and that command's config."""
    separator = argv.index("--") if "--" in argv else len(argv)
    options = _build_parser().parse_args(argv[:separator])

    command = argv[separator + 1 :]
    if command and command[0] == "distquant":
        command = command[1:]
    if not command:
        raise UserError("Name the command after `--`, such as `-- quantize MODEL --out RUN`.")
    # Parsing the command here shows a mistake now, and not after hours in the queue.
    _, config = parse_command(command)
    return options, command, config


def _build_parser() -> argparse.ArgumentParser:
    """Return the parser of the options before `--`, with a subcommand for each scheduler."""
    parser = argparse.ArgumentParser(
        "distquant submit",
        description=describe_with_examples(
            "Run a distquant command on a cluster.", slurm_job.EXAMPLES | ray_job.EXAMPLES
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    schedulers = parser.add_subparsers(required=True, metavar="slurm|ray")
    for name, module in (("slurm", slurm_job), ("ray", ray_job)):
        summary = f"Run the command that follows `--` as a {name.title()} job."
        subparser = schedulers.add_parser(
            name,
            usage=f"distquant submit {name} [OPTIONS] -- COMMAND ...",
            help=f"submit a {name.title()} job",
            description=describe_with_examples(summary, module.EXAMPLES),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(submit=module.submit)
        module.add_arguments(subparser)
        subparser.add_argument(
            "--no-check", action="store_true", help="submit the job without the checks of --dry-run"
        )
    return parser
