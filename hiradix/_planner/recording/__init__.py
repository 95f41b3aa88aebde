"""Records a cache's requests as a trace. Read `docs/recording.md`, and then `recorder.py`."""
