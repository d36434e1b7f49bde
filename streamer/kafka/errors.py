"""Translating kafka-python's exceptions to `StreamerError`s that name the cause and the fix."""

from kafka import errors

from streamer.errors import BadUsage, StreamerError, Unavailable
from streamer.kafka.compat import BootstrapError


def translate_kafka_error(
    error: Exception, *, address: str, operation: str, topic: str, has_config_file: bool
) -> StreamerError:
    """The error to raise in place of a `KafkaError`.

    Args:
        error: The client's exception.
        address: The bootstrap servers.
        operation: The ACL operation that the failed request needs, such as "Write".
        topic: The request's topic, or "" if the caller does not know it.
        has_config_file: Whether `--kafka-config` was given.
    """
    server = f"Kafka at {address}"
    if isinstance(error, errors.KafkaConfigurationError):
        return BadUsage(f"invalid Kafka client settings: {error}")
    if isinstance(error, errors.SaslAuthenticationFailedError):
        # Retriable, because a broker that is starting gives the same response.
        return Unavailable(
            f"{server} rejected the login: check the user name, password and mechanism "
            "in --kafka-config"
        )
    # A producer that may write to no topic is denied its producer id, with a plain KafkaError.
    if "AuthorizationFailedError" in repr(error):
        resource = _format_resource(error, topic)
        return StreamerError(
            f"{server} denied access: its ACLs must allow {operation} on {resource}"
        )
    reason = error.args[0] if isinstance(error, BootstrapError) else type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return Unavailable(
            f"{server} has a certificate that is not trusted for this host: "
            "check ssl_cafile in --kafka-config"
        )
    flags = "--kafka and --kafka-config" if has_config_file else "--kafka"
    return Unavailable(f"{server} is unavailable ({reason}): check {flags}")


def _format_resource(error: Exception, topic: str) -> str:
    """Name the resource of an authorization error."""
    if isinstance(error, errors.GroupAuthorizationFailedError):
        return "the workers' consumer group"
    if isinstance(error, errors.TopicAuthorizationFailedError) and error.args and not topic:
        names = error.args[0]
        topic = names if isinstance(names, str) else ", ".join(sorted(names))
    return f"topic {topic}" if topic else "the deployment's topics"
