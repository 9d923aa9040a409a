"""The views of the Inside the network page."""
