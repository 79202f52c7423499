from workers.cli.service import api as api
