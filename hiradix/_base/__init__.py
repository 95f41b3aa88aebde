"""What all packages share: errors, units, layouts, reuse rules, keys, counters and plans."""
