//! What the drivers of consumer cards do.
