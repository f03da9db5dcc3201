"""The gateway actor: client connections, interest, routing and API dispatch."""
