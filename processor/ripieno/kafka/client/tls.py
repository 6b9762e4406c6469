"""`ssl.SSLContext` factories that verify certificates as librdkafka does with the same settings."""

import ssl

from ripieno.errors import UserError
from ripieno.settings.kafka import KafkaSettings

_FALSE_VALUES = ("false", "f", "0")


def create_broker_context(kafka: KafkaSettings) -> ssl.SSLContext | None:
    """Return the context for aiokafka's broker connections, or None if TLS is disabled."""
    if not kafka.uses_tls:
        return None
    client_properties = {key: value.get_secret_value() for key, value in kafka.client.items()}
    context = _create_ssl_context(kafka, load_system_certs=not kafka.ca_file)
    should_verify = (
        client_properties.get("enable.ssl.certificate.verification", "true").lower() not in _FALSE_VALUES
    )
    if (
        not should_verify
        or client_properties.get("ssl.endpoint.identification.algorithm", "").lower() == "none"
    ):
        context.check_hostname = False
    if not should_verify:
        context.verify_mode = ssl.CERT_NONE
    if ciphers := client_properties.get("ssl.cipher.suites"):
        context.set_ciphers(ciphers)
    if crl_path := client_properties.get("ssl.crl.location"):
        context.load_verify_locations(crl_path)
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    return context


def create_issuer_context(kafka: KafkaSettings) -> ssl.SSLContext:
    """Return the context for the token issuer, which trusts both the system CAs and `kafka.ca_file`."""
    return _create_ssl_context(kafka, load_system_certs=True)


def _create_ssl_context(kafka: KafkaSettings, load_system_certs: bool) -> ssl.SSLContext:
    # From Python 3.13, `create_default_context` rejects CA certificates made with `openssl`'s defaults.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if load_system_certs:
        context.load_default_certs()
    try:
        if kafka.ca_file:
            context.load_verify_locations(kafka.ca_file)
        if kafka.cert_file:
            password = kafka.key_password.get_secret_value() if kafka.key_password else ""
            context.load_cert_chain(kafka.cert_file, kafka.key_file, password)
    except OSError as error:
        raise UserError(f"Cannot use kafka.ca_file, cert_file or key_file: {error.strerror}") from None
    return context
