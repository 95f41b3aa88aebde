"""`PrefixCache`, with its leases and steps."""
