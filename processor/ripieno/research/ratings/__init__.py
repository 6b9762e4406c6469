"""Rating prediction by stacking, after Ghai, Dhar and Shukla: base models (members), then stacker levels."""
