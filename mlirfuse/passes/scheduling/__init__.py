"""The passes that choose a kernel's plan and carry it out."""
