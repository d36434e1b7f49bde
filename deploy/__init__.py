"""Real Kafka and Redis servers on loopback, for development and tests."""
