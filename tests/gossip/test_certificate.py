import datetime
import subprocess
import sys

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.protocol.certificate import credentials
from covey.protocol.sealing import derive


@settings(deadline=None)
@given(st.binary(min_size=1, max_size=64))
def test_the_credentials_are_those_that_the_x509_library_builds(key):
    private = Ed25519PrivateKey.from_private_bytes(derive(key, "link"))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "covey")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=1,
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(private, None)
    assert credentials(key) == (
        certificate.public_bytes(Encoding.PEM),
        private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def test_daemons_do_not_hold_the_x509_library_in_memory():
    script = (
        "import sys, covey.agent.startup, covey.coordinator.server, covey.protocol.link\n"
        "covey.protocol.link.Link(b'key')\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert "covey.protocol.certificate" in modules
    assert not {"cryptography.x509", "cryptography.hazmat.primitives.serialization"} & set(modules)
