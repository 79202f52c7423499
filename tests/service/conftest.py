from tests.support.rig import listing_rig, lost_wake_ups, rig  # noqa: F401
