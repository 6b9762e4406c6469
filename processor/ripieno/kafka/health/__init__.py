"""Health monitoring: heartbeats, app status and stall detection."""
