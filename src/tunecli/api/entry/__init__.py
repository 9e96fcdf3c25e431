"""A function for each command, that does what the command does and returns what `--json` prints.

torch takes seconds to import, so each checks what it can before it imports the module that does the work.
"""

import os

PathLike = str | os.PathLike[str]
