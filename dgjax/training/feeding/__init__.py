"""The batches that the loop is fed, from the host or from the device."""
