"""Random graphs, run under random legal plans and compared with eager and float64."""
