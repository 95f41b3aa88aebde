"""The planner's calls for a server that allocates its own device pages, as SGLang does."""
