from workers.cli.service import migrate as migrate
