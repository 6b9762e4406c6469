"""App-level administration: topic provisioning, input gap acceptance and reset."""
