"""Request and response types, and the services that answer recommendation requests."""
