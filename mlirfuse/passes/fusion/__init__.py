"""The steps of `fuse-group`: choose buffers, trace loop nests, align and merge them, outline."""
