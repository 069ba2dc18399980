"""Elementary functions and float conversions, written once for both targets."""
