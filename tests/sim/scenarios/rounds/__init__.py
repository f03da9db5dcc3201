"""The rules that keep it safe to gather many connections' requests into one round."""
