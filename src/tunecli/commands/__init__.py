"""Each module has one command's function, which puts the parts together and returns what `--json` prints.

torch takes seconds to import, so each checks what it can before it imports the module that does the work.
"""

import os

PathLike = str | os.PathLike[str]
