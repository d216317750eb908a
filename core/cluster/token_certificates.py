"""Certificates that come from a token. Whoever holds it works out the same authority, and has that sign a fresh key."""

import datetime
import hashlib

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# A listener shows its certificate to whoever connects, who can then test guesses of the token at home. So each guess
# is made to cost 32 MiB and about a tenth of a second. Tasks agree only if these are equal.
_SCRYPT = {"n": 1 << 15, "r": 8, "p": 1, "maxmem": 64 << 20}
_SALT = b"eagermesh-authority/1"
_KEY_BYTES = 31  # any such number is below the order of P-256

# Valid at any time, so that no clock matters. RFC 5280 gives this last date to a certificate that never expires.
_FIRST_DAY = datetime.datetime(1950, 1, 1, tzinfo=datetime.UTC)
_LAST_DAY = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.UTC)

_AUTHORITY = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "eagermesh token")])


def issue(token: str | None, name: str) -> tuple[bytes, bytes, bytes]:
    """The authority, a certificate for `name` that serves and dials, and its key, all in PEM."""
    seed = hashlib.scrypt(token.encode(), salt=_SALT, dklen=_KEY_BYTES, **_SCRYPT) if token else b""
    authority_key = ec.derive_private_key(int.from_bytes(seed) + 1, ec.SECP256R1())
    own_key = ec.generate_private_key(ec.SECP256R1())
    authority = _draft(_AUTHORITY, authority_key).add_extension(x509.BasicConstraints(True, 0), critical=True)
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    own = (
        _draft(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]), own_key)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    )
    pem = serialization.Encoding.PEM
    return (
        authority.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        own.sign(authority_key, hashes.SHA256()).public_bytes(pem),
        own_key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _draft(subject: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        _AUTHORITY, subject, key.public_key(), x509.random_serial_number(), _FIRST_DAY, _LAST_DAY
    )
