"""Options that commands in several modules use."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from monai_pa.errors import InputError
from monai_pa.io import OPTION_HELP, OptionHelp, ReadOptions

type Command = Callable[..., None]

OutputDir = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The output directory.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed. Equal seeds give equal results.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:1. Default: CUDA if available.")]
Reset = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Return a stored option, such as maps or spacing, to its default."),
]
Labels = Annotated[
    str | None,
    typer.Option(metavar="MAP", help="Classes to add, as 11=nerve; or all classes, as 0=background,255=carotid."),
]


def parse_labels(labels: str | None) -> dict[str, str]:
    """Parse ``--labels`` into a mapping from label value to class name."""
    pairs = [pair.partition("=") for pair in labels.split(",")] if labels else []
    if not all(value.strip().isdecimal() and name.strip() for value, _, name in pairs):
        raise typer.BadParameter("expected VALUE=NAME pairs, such as 0=background,255=carotid.", param_hint="--labels")
    return {value: name for value, _, name in pairs}


def make_option(name: str, option_help: OptionHelp, value_type: Any = str, callback: Any = None) -> Parameter:
    """Create the keyword parameter from which Typer builds the option ``--name``."""
    panel, metavar, text = option_help
    flag = f"--{name.replace('_', '-')}"
    option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, callback=callback)
    annotation, default = (Annotated[value_type | None, option], None) if metavar else (Annotated[bool, option], False)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def add_options(command: Command, parameters: list[Parameter]) -> Command:
    """Add ``parameters`` to the signature that Typer reads. ``command`` receives them as variadic keywords."""
    declared = signature(command).parameters.values()
    parameters = [parameter for parameter in declared if parameter.kind != Parameter.VAR_KEYWORD] + parameters
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def add_read_options(command: Command) -> Command:
    """Add one option per ``ReadOptions`` field. ``command`` receives those that are set, after validation."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        read_options = {name: value for name in OPTION_HELP if (value := arguments.pop(name)) not in (None, False)}
        try:
            ReadOptions.parse(**read_options)
        except InputError as error:  # a usage error, which exits with status 2
            raise typer.BadParameter(str(error)) from error
        command(**arguments, **read_options)

    return add_options(run_command, [make_option(name, option_help) for name, option_help in OPTION_HELP.items()])
