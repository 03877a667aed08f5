"""Commands for developers, which are no part of the wheel."""
