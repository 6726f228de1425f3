"""`python -m runtime` is the `boardmate` command."""

import os
import sys

# `-m` puts the working directory first on the path, where a user's own `actors` or `config` would shadow ours.
if not sys.flags.safe_path and os.path.realpath(sys.path[0]) != os.path.dirname(
    os.path.dirname(os.path.realpath(__file__))
):
    del sys.path[0]

from runtime.cli import main

main()
