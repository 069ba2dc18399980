"""Our passes, one to a file, in a folder for each level."""
