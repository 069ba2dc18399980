"""Reports of what the compiler did, as text and as a page."""
