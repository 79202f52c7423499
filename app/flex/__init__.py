"""Flex: a request that waits on its own connection, and runs in the slack as a batch's line does.

The process that holds the connection, an API or a gateway, owns the request. `intake` checks it,
`router` chooses a dispatcher, and `links` carry the `messages` between the two. `replies` turns
what comes back into HTTP, and `service` joins the parts. Only counts reach SQL, through `queues`.
"""
