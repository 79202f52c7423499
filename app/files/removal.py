"""Its callers are moving to `app.files.service`."""

import sys

from app.files import service

sys.modules[__name__] = service
