from tests.support.rig import lost_wake_ups, rig  # noqa: F401
