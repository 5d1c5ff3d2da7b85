"""What an engine folder holds. Nothing here imports PyTorch."""
