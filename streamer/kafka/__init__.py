"""Kafka clients, topics and record formats."""
