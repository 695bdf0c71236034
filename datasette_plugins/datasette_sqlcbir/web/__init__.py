"""Routing, request handling and pagination."""
