"""`hiradix doctor`, which examines the machine or a server, and says how to fix what is wrong."""
