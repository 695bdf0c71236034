"""Reads and samples videos. Every module but `tags` imports PyAV, so call `require_video_decoder` first."""
