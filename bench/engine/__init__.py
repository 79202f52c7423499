"""A step-level model of vLLM. The names here run in virtual time; `server` adds HTTP."""

from bench.engine.plugin import PluginEngine, engine_for
from bench.engine.profiles import CPU, H100, INSTANT, Profile
from bench.engine.scheduler import Engine, Step
from bench.engine.sequence import Sequence

__all__ = [
    "CPU",
    "H100",
    "INSTANT",
    "Engine",
    "PluginEngine",
    "Profile",
    "Sequence",
    "Step",
    "engine_for",
]
