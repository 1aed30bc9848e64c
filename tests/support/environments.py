"""Virtual environments that borrow the tests' own packages, which would take minutes to install again."""

import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder, install, without):
    """Gives its Python. `install` is for pip; the packages named in `without` are not borrowed."""
    python, own = folder / "bin" / "python", Path(sysconfig.get_path("purelib"))
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *install, cwd=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    unwanted = (each for name in without for each in metadata.distributions(name=name, path=[str(own)]))
    dropped = {file.parts[0] for each in unwanted for file in each.files}
    for entry in own.iterdir():
        if entry.name not in dropped and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    return python
