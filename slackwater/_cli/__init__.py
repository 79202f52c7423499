"""The `slackwater` command."""

import click

from slackwater._cli.registry import LazyGroup, has_server


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="slackwater" if has_server() else "slackwater-client")
def main() -> None:
    """Run batch jobs in the slack of a vLLM server, within a bound on its chat's latency."""
