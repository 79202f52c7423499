"""A real vLLM of a test's own, for flags that the shared servers do not have."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

from tests.support.stack import free_port, spawn, wait_until

ROOT = Path(__file__).parents[2]


@contextmanager
def real_vllm(folder, kind, flags, **variables):
    """Yields its URL. Its log is `folder / "log"`."""
    port, log = os.environ.get("PORT") or free_port(), folder / "log"
    env = os.environ | {"PORT": str(port), **variables}
    command = [ROOT / "scripts/real-vllm", "serve", kind, *flags.split()]
    with log.open("w") as output:
        process = spawn(command, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        wait_until(
            lambda: "startup complete" in log.read_text() or process.poll(), 400, log.read_text
        )
        assert process.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
