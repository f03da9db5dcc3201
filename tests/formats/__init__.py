"""What each format version has written, and that it still opens."""
