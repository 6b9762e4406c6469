"""The protocol between producers and intake: input topics, message encoding, limits and admin requests."""
