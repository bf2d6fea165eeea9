"""Runs one request on several ranks, with torch.distributed."""
