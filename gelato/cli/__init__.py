"""The `gelato` command."""

from gelato.cli.distill import distill
from gelato.cli.generate import generate
from pc_core.commands import make_app, run

app = make_app("Fluent text from a language model, guaranteed to meet a constraint.")
app.command()(generate)
app.command()(distill)


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    run(app, "gelato")
