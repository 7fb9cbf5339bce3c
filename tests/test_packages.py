import subprocess
import sys

import pytest
import typer

import gelato.cli
import gelato.errors
import pc_core
import tiramisu.cli
from pc_core.checks import validate_integer

HELP_SCRIPT = """
import contextlib, sys
from {name}.cli import main
for command in {commands}:
    sys.argv = ["{name}", *command, "--help"]
    with contextlib.suppress(SystemExit):
        main()
sys.exit(", ".join({{"torch", "transformers", "diffusers"}} & set(sys.modules)) or 0)
"""


@pytest.mark.parametrize("package", [gelato, tiramisu])
def test_help_does_not_import_torch(package):
    commands = [[], *([name] for name in typer.main.get_group(package.cli.app).commands)]
    script = HELP_SCRIPT.format(name=package.__name__, commands=commands)
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.count("Usage: ") == len(commands) > 2


@pytest.mark.parametrize("package", [pc_core, gelato, tiramisu])
def test_every_public_name_resolves(package):
    assert set(package.__all__) <= set(dir(package))
    assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
    assert not hasattr(package, "absent")


@pytest.mark.parametrize("name", gelato.errors.__all__)
def test_every_exception_class_is_exported_and_is_a_value_error(name):
    assert issubclass(getattr(gelato, name), gelato.UserError)
    assert issubclass(getattr(gelato, name), ValueError)


@pytest.mark.parametrize("value", [0, 9, 1.0, "1", None])
def test_integers_are_validated(value):
    with pytest.raises(
        gelato.InvalidArgument, match=f"n must be a whole number from 1 to 8, not {value!r}"
    ):
        validate_integer("n", value, 1, 8)
