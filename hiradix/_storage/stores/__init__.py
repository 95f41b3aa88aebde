"""The stores that come with hiradix."""
