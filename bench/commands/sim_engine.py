"""`slackwater sim-engine`"""

import asyncio
import gc
from contextlib import suppress
from dataclasses import replace

import click
import uvloop

from bench.engine.profiles import INSTANT, PROFILES
from bench.engine.server import LiveEngine, create_app, serving


@click.command("sim-engine")
@click.option("--port", type=click.IntRange(0, 65535), required=True, help="0 picks a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="It asks for no key.")
@click.option("--model", default="test-model", show_default=True, help="The name that it serves.")
@click.option(
    "--profile",
    type=click.Choice(list(PROFILES)),
    default="h100",
    show_default=True,
    help="The hardware whose speed and size it imitates.",
)
@click.option("--instant", is_flag=True, help="Take no time to answer.")
@click.option("--plugin", is_flag=True, help="Pace batch work as Slackwater's plugin does.")
def sim_engine(port: int, host: str, model: str, profile: str, instant: bool, plugin: bool) -> None:
    """Serve a simulated vLLM, for trials and tests. Its answers are nonsense."""

    async def serve() -> None:
        engine = LiveEngine(
            replace(INSTANT if instant else PROFILES[profile], plugin=plugin), model
        )
        async with serving(create_app(engine), host, port) as bound:
            click.echo(f"SIMULATED engine serving '{model}' at http://{host}:{bound}")
            await asyncio.Event().wait()

    # So that no collection, by walking all that has been imported, stalls a step.
    gc.freeze()
    try:
        with suppress(KeyboardInterrupt):
            uvloop.run(serve())
    except OSError as error:
        raise click.ClickException(
            f"cannot listen on {host}, port {port}: {error.strerror}"
        ) from None
