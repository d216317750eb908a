import codecs
from datetime import UTC, datetime
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from eagermesh.core.cluster import settings, tls
from eagermesh.core.errors import ConfigError
from tests.support.certificates import Authority, environment

CA, CERT, KEY = settings.TLS_FILES


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def loaded(variables):
    with environment(variables):
        return tls.configured()


def refusal(variables):
    with pytest.raises(ConfigError) as caught:
        loaded(variables)
    return str(caught.value)


def test_files_as_people_save_them_equal_clean_ones(authority):
    clean = authority.issue()
    saved = {
        name: codecs.BOM_UTF8 + Path(clean[name]).read_bytes().replace(b"\n", b" \r\n").rstrip()
        for name in (CA, CERT, KEY)
    }
    expected = loaded(clean)
    assert expected.chain == Path(clean[CERT]).read_bytes()
    assert loaded({name: authority.file(content) for name, content in saved.items()}) == expected
    for both in (saved[KEY] + saved[CERT], "subject=é\n".encode() + saved[CERT] + b"\n" + saved[KEY]):
        assert loaded(authority.trusting | {CERT: authority.file(both)}) == expected
    assert "PRIVATE" not in repr(expected)


def test_half_a_configuration_is_an_error_and_not_plain_text(authority):
    good = authority.issue()
    assert loaded({"EAGERMESH_TLS_MUTUAL": "0", CA: ""}) is None
    for alone in ({CERT: good[CERT]}, {KEY: good[KEY]}, {"EAGERMESH_TLS_MUTUAL": "1"}):
        assert "needs EAGERMESH_TLS_CA" in refusal(alone)
    assert "without its certificate" in refusal(good | {CERT: ""})
    assert "holds no private key" in refusal(good | {KEY: ""})
    assert "EAGERMESH_TLS_MUTUAL is 'perhaps'" in refusal(good | {"EAGERMESH_TLS_MUTUAL": "perhaps"})


@pytest.mark.parametrize("name", [CA, CERT, KEY])
def test_a_bad_file_is_named(authority, name):
    good = authority.issue()
    lines = Path(good[name]).read_bytes().splitlines(keepends=True)
    for path, cause in {
        str(authority.folder / "none.pem"): "No such file",
        str(authority.folder): "Is a directory",
        authority.file(b""): "holds no",
        authority.file(bytes(range(256))): "holds no",
        authority.file(b"".join(lines[:-1])): "holds no",
        authority.file(b"".join([lines[0], *lines[2:]])): "damaged",
        authority.file(bytes(tls.MAX_FILE_BYTES + 1)): "past the limit",
    }.items():
        with pytest.raises(ConfigError, match=cause) as caught:
            loaded(good | {name: path})
        assert path in str(caught.value)


def test_a_key_that_is_anothers_or_encrypted_is_refused(authority):
    good = authority.issue()
    assert "do not match" in refusal(good | {KEY: authority.issue()[KEY]})
    key = serialization.load_pem_private_key(Path(good[KEY]).read_bytes(), None)
    for form in (serialization.PrivateFormat.PKCS8, serialization.PrivateFormat.TraditionalOpenSSL):
        locked = key.private_bytes(serialization.Encoding.PEM, form, serialization.BestAvailableEncryption(b"word"))
        assert "is encrypted" in refusal(good | {KEY: authority.file(locked)})


@pytest.mark.parametrize(("year", "cause"), [(2001, "has expired"), (2200, "not yet valid")])
def test_a_certificate_out_of_date_is_refused(authority, year, cause):
    dates = {"not_before": datetime(year, 1, 1, tzinfo=UTC), "not_after": datetime(year, 2, 1, tzinfo=UTC)}
    assert cause in refusal(authority.issue(**dates))
