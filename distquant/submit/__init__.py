"""`distquant submit slurm|ray [OPTIONS] -- COMMAND ...`"""

import argparse

from distquant.config.arguments import parse_command
from distquant.errors import UserError
from distquant.submit import ray_job, slurm_job


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser("distquant submit", allow_abbrev=False)
    kinds = parser.add_subparsers(required=True, metavar="slurm|ray")
    for name, module in (("slurm", slurm_job), ("ray", ray_job)):
        usage = f"distquant submit {name} [OPTIONS] -- COMMAND ..."
        kind = kinds.add_parser(
            name, usage=usage, help=f"submit a {name.title()} job", allow_abbrev=False
        )
        kind.set_defaults(submit=module.submit)
        module.add_arguments(kind)
        kind.add_argument(
            "--no-check", action="store_true", help="queue it without the checks of --dry-run"
        )
    options = parser.parse_args(argv[:split])
    command = argv[split + 1 :]
    command = command[1:] if command[:1] == ["distquant"] else command
    if not command:
        raise UserError("Name the command after `--`, such as `-- quantize MODEL --out RUN`.")
    # Parsing the command here shows a mistake now, and not after hours in the queue.
    _, config = parse_command(command)
    return int(options.submit(options, command, config))
