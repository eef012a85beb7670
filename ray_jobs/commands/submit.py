"""The command that sends any other to a cluster."""

from __future__ import annotations

from typing import Annotated

import typer


def submit(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="As it would follow `satdet`.")],
    address: Annotated[
        str,
        typer.Option(
            metavar="URL", envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"], help="Of the cluster's dashboard."
        ),
    ] = "http://127.0.0.1:8265",
    wait: Annotated[bool, typer.Option(help="Follow the job's log, and exit with its code.")] = True,
) -> None:
    """Run a command on a Ray cluster, with this code and your YAML and Python files."""
    from detectors.errors import InputError
    from ray_jobs.commands.submission import REMOTE_COMMANDS, check_job, send_job

    name, *arguments = command
    if name not in REMOTE_COMMANDS:
        raise InputError(f"Cannot submit {name}. Use one of {', '.join(REMOTE_COMMANDS)}.")
    root = context.find_root()
    parsed = root.command.get_command(root, name).make_context(name, list(arguments), root)  # type: ignore[attr-defined]
    raise typer.Exit(send_job(check_job(name, arguments, parsed.params), address, wait))
