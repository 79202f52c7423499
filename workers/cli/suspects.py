from slackwater._http.connection import Connection as Connection
from workers.cli.controls import suspects as suspects
