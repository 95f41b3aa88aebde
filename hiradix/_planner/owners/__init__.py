"""Who allocates device pages: hiradix, an engine, or an engine that caches them itself."""
