"""The JetStream API: finds who can answer each request, and waits until its effect is visible."""
