"""TorchRL adapters. Internal: import the public names from `lazyclip`."""
