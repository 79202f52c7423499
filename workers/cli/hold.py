from workers.cli.controls import hold as hold
from workers.cli.controls import release as release
