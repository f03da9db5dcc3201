"""The simulated world: time, processes, network, disks, and stand-ins for the actors' shells."""
