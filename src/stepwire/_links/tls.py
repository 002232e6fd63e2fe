"""The TLS settings of wss://, and what to do about a certificate that is refused."""

import ssl

from stepwire._errors import BridgeError
from stepwire._links.base import LinkSettings

# OpenSSL's codes: for a certificate outside its dates, and for those of its strict checks.
_OUT_OF_DATE = 9, 10
_NOT_TO_STANDARD = range(80, 94)


def server_context(settings: LinkSettings) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert or "", settings.tls_key, password="")
    except OSError as error:
        raise BridgeError(
            f"Cannot load tls_cert and tls_key ({error}). They must be the paths of a PEM "
            "certificate and its key, with no passphrase."
        ) from None
    return context


def client_context(settings: LinkSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca)
    except OSError as error:
        raise BridgeError(f"Cannot load the CA file {settings.tls_ca}: {error}.") from None
    # So that tls_ca may be the server's own certificate, whoever signed it.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def advice(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _OUT_OF_DATE:
        return "Check this machine's clock, and renew the certificate if it has expired."
    if error.verify_code in _NOT_TO_STANDARD:
        return (
            "Python 3.13 and later refuse a chain of certificates that does not follow RFC 5280. "
            "Give the client the server's own certificate with --tls-ca, or make the chain again. "
            "For the CA, `openssl req -x509` needs `-addext keyUsage=critical,keyCertSign`."
        )
    return (
        "Check the host's name, and give the client the server's certificate or its CA with "
        "--tls-ca."
    )
