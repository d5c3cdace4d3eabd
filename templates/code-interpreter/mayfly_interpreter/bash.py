"""Cells of bash. Each is a script, which leaves its directory and its exported variables to the next."""

import os
import subprocess
import tempfile
from pathlib import Path

from .messages import Emit, error, parse_environment

WRAPPER = """trap '/usr/bin/env -0 >"$0.after"' EXIT; source "$0" """


def execute(code: str, emit: Emit) -> None:
    with tempfile.TemporaryDirectory() as directory:
        script, after = Path(directory, "cell"), Path(directory, "cell.after")
        script.write_text(code)
        status = subprocess.call(["/bin/bash", "-c", WRAPPER, script])
        # There is none after an `exec`, or if the script has a trap of its own.
        if after.exists() and (variables := parse_environment(after.read_bytes())):
            os.environ.clear()
            os.environ.update({name: value for name, value in variables.items() if name not in ("_", "SHLVL")})
            if os.path.isdir(cwd := variables.get("PWD", "")):
                os.chdir(cwd)
    if status != 0:
        emit(error("ExitStatus", str(status), f"the script exited with {status}"))
