"""The jetray command."""
