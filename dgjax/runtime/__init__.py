"""What every layer uses: files, devices, the console, and the types of settings."""
