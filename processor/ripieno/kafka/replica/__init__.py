"""Read-only replicas of stage instances, and the server role that serves requests from them."""
