"""The subject alternative names of the first certificate in a chain."""

from cryptography import x509


def host_names(chain: bytes) -> list[str]:
    return [name.lower() for name in _alternative_names(chain).get_values_for_type(x509.DNSName)]


def names_an_ip(chain: bytes) -> bool:
    return bool(_alternative_names(chain).get_values_for_type(x509.IPAddress))


def _alternative_names(chain: bytes) -> x509.SubjectAlternativeName:
    try:
        certificate = x509.load_pem_x509_certificate(chain)
        return certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.InvalidVersion, x509.ExtensionNotFound):  # this parser is stricter than OpenSSL's
        return x509.SubjectAlternativeName([])
