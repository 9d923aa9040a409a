"""What every solver runs on: the problem, the network, the loop and verification."""
