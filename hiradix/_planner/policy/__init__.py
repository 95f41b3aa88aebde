"""What is worth keeping, and what is backed up when."""
