"""The ``monai-pa`` command line. Each command imports its workflow when it runs, so that ``--help`` starts quickly."""

import platform
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from monai_pa import __version__, console
from monai_pa.cli import data, models, results
from monai_pa.errors import InputError

app = typer.Typer(
    help="Label the tissue in photoacoustic and ultrasound scans. For research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("demo")(models.start_demo)
app.command("segment")(results.segment_scans)
app.command("label")(results.label_scans)
app.command("measure")(results.measure_scans)
app.command("datalist")(data.create_datalist)
app.command("train")(models.train_model)
app.command("evaluate")(models.evaluate_model)
app.command("export")(models.export_bundle)
app.command("convert")(data.convert_scans)
app.command("simulate")(data.simulate_cohort)
app.command("experiment")(models.run_experiment)


def _print_versions(is_requested: bool) -> None:
    if is_requested:
        libraries = f"Python {platform.python_version()}, torch {version('torch')}, MONAI {version('monai')}"
        typer.echo(f"monai-pa {__version__} ({libraries})")
        raise typer.Exit


@app.callback()
def _add_global_options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_versions, is_eager=True, help="Print the versions, and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command in ``sys.argv``. Invalid input exits with status 1, and invalid usage with status 2."""
    console.configure_logging()
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
