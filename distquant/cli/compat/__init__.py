"""`distquant compat nvidia|amd|meta|tenstorrent`: the flags of the scripts that distquant replaces.

Each becomes one plain command, whose files are then put where the script left its own.
"""

import argparse

from distquant.cli.compat import amd, llama, nvidia

_SCRIPTS = {
    nvidia.nvidia: nvidia.nvidia_flags,
    amd.amd: amd.amd_flags,
    llama.meta: llama.meta_flags,
    llama.tenstorrent: llama.tenstorrent_flags,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("distquant compat", allow_abbrev=False)
    scripts = parser.add_subparsers(required=True, metavar="nvidia|amd|meta|tenstorrent")
    for script, add_flags in _SCRIPTS.items():
        about = script.__doc__
        own = scripts.add_parser(script.__name__, help=about, description=about, allow_abbrev=False)
        own.set_defaults(script=script)
        own.add_argument("--overwrite", action="store_true", help="as for the plain command")
        add_flags(own.add_argument)
    flags = parser.parse_args(argv)
    print(flags.script(flags))
    return 0
