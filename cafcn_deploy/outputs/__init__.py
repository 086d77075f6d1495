"""What `run` writes, and the folder that it writes into."""
