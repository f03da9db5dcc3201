"""Ray actors: thin shells that own sockets, files and clocks, and drive the cores."""
