"""`jetray doctor`: checks a host or a running cluster, and says what to do about each problem."""
