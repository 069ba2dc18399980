"""The tile level: its view, and how it is read, written and edited."""
