"""A saved TorchScript module as the source of a build."""
