"""Our passes, one to a file, and the pipelines that mix them with upstream's."""
