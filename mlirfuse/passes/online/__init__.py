"""The algebra behind `fuse-online`."""
