"""jetray as users install it."""
