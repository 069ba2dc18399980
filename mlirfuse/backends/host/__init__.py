"""Host code: what runs between kernels, as machine code on CPython's C interface."""
