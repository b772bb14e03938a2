"""The real daemon, agents and clients, on a simulated network, clock, disk and machines."""
