"""Reads photos, masks, folders, video and cameras."""
