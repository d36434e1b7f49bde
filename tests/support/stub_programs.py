"""Shell scripts that replace real programs on the PATH."""


def write_stub_program(directory, name, script):
    """Write `script` as the executable `name` in `directory`, and return its path."""
    path = directory / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path
