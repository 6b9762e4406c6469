"""The clusterer's models: the event-time watermark, rate limiting, soft user clusters and node routing."""
