"""From torch's graphs to linalg: the backend, decompositions, partitioning and import."""
