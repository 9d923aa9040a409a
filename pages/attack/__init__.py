"""The parts that only the Attack page uses: its viewer, pinning and downloads."""
