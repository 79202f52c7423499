from workers.cli.service import worker as worker
