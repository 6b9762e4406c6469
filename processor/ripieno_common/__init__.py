"""Code that the processor and the producers share. It imports neither."""
