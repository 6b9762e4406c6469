"""The local model that each node trains on the events routed to it."""
