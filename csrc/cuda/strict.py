"""Runs a compiler, and fails if ptxas says that it repaired or serialized something. To ptxas that is no warning."""

import re
import subprocess
import sys
from pathlib import Path

NOTICE = re.compile(r"\bC75\d\d\b|Potential Performance Loss")

if __name__ == "__main__":
    command = sys.argv[1:]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    print(result.stdout, end="")
    if NOTICE.search(result.stdout):
        Path(command[command.index("-o") + 1]).unlink(missing_ok=True)
        sys.exit("error: ptxas had to repair a kernel; see its notice above")
    sys.exit(result.returncode)
