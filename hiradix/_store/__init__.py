"""Where pages live: device backends, the translation, and offsets in the host arena."""
