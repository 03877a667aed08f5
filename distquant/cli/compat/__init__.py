"""`distquant compat nvidia|amd|meta|tenstorrent`: the flags of the scripts that distquant replaces.

A script's flags become one plain command, whose files are then put where the script left its own.
Most of distquant imports torch, so this package imports it only once there is work to do.
"""

import argparse

from distquant.cli.compat import amd, llama, nvidia

# Each script has a function that runs it, whose docstring is its help, and one that adds its flags.
_SCRIPTS = {
    "nvidia": (nvidia.run_nvidia, nvidia.nvidia_flags),
    "amd": (amd.run_amd, amd.amd_flags),
    "meta": (llama.run_meta, llama.meta_flags),
    "tenstorrent": (llama.run_tenstorrent, llama.tenstorrent_flags),
}


def main(argv: list[str]) -> int:
    """Run the arguments that follow `distquant compat`, and print the summary."""
    parser = argparse.ArgumentParser("distquant compat", allow_abbrev=False)
    subparsers = parser.add_subparsers(required=True, metavar="|".join(_SCRIPTS))
    for name, (run_script, add_flags) in _SCRIPTS.items():
        about = run_script.__doc__
        subparser = subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        subparser.set_defaults(run_script=run_script)
        subparser.add_argument(
            "--overwrite",
            action="store_true",
            help="replace what distquant made here with other settings",
        )
        add_flags(subparser.add_argument)

    flags = parser.parse_args(argv)
    print(flags.run_script(flags))
    return 0
